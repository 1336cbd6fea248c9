"""Finds extensions: kdhpc's own by the package that holds them, and a user's by a name such as `package.module:name`.

A user's module lies in the working directory or on the Python path. Its source is read without running it wherever
that is enough, since a login node may lack the libraries and the GPU that it needs.
"""

import ast
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, TypeVar

from kdhpc.errors import KdhpcError

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
Extension = TypeVar("Extension", bound=type)


def built_in(package: str, base: Extension, module: str = "") -> list[Extension]:
    """The subclasses of `base` that the modules of a kdhpc package define, or the `module` of each of its folders."""
    defined = (value for one in _modules_of(package, module) for value in vars(one).values() if _is_from(value, one))
    return [value for value in defined if issubclass(value, base) and value is not base]


@cache
def _modules_of(package: str, module: str) -> list[Any]:
    root = importlib.import_module(f"{__package__}.{package}")
    found = [one for one in pkgutil.iter_modules(root.__path__, f"{root.__name__}.") if one.ispkg == bool(module)]
    return [importlib.import_module(f"{one.name}.{module}" if module else one.name) for one in found]


def _is_from(value: Any, module: Any) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def is_built_in(reference: str) -> bool:
    return reference.startswith(f"{__package__}.")


def _split(reference: str) -> tuple[str, str]:
    module, _, name = reference.partition(":")
    if not all(word.isidentifier() for word in [*module.split("."), name]):
        raise KdhpcError(f"'{reference}' is not an import path such as my_package.my_module:name.")
    return module, name


def _find(module: str, search: list[str]) -> dict[str, ModuleSpec]:
    """The module and the packages that hold it, as far as they are found."""
    found: dict[str, ModuleSpec] = {}
    name = ""
    for word in module.split("."):
        if (spec := PathFinder.find_spec(word, search)) is None:
            break
        name = f"{name}.{word}" if name else word
        found[name], search = spec, list(spec.submodule_search_locations or [])
    return found


def plugin_source(reference: str) -> Path:
    """The file that defines a plug-in, found without running it."""
    module = _split(reference)[0]
    spec = _find(module, [os.getcwd(), *sys.path]).get(module)
    if spec is None:
        raise KdhpcError(f"The module of '{reference}' is neither in {os.getcwd()} nor on the Python path.")
    if spec.origin is None:
        raise KdhpcError(f"'{reference}' names a folder, not a module.")
    return Path(spec.origin)


def plugin_modules(reference: str) -> dict[str, Path]:
    """By name, the user's modules that a plug-in is made of: its own, and all that these import, found without
    running any. Installed libraries do not count, apart from the package that holds the plug-in."""
    module, source = _split(reference)[0], plugin_source(reference)
    root = source.parents[module.count(".") + (source.stem == "__init__")]
    folders = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(os.pathsep), str(root), str(source.parent)]
    own = [os.path.abspath(one) for one in folders if one and not LIBRARY_FOLDERS.intersection(Path(one).parts)]
    files: dict[str, Path] = {}
    waiting, seen = [module], {module}
    while waiting:
        wanted = waiting.pop()
        package = wanted.partition(".")[0]
        if package == __package__ or package in sys.builtin_module_names:
            continue
        for name, spec in _find(wanted, [str(root)] if package == module.partition(".")[0] else own).items():
            if spec.origin and name not in files:
                files[name] = Path(spec.origin)
                waiting += {whole for _, whole in _imports(name, files[name])} - seen
                seen.update(waiting)
    return dict(sorted((files | {module: source}).items()))


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes() if file.suffix == ".py" else b"")
    except (SyntaxError, ValueError) as error:
        raise KdhpcError(f"{file} is not valid Python: {error}") from None


def _imports(module: str, file: Path) -> Iterator[tuple[str, str]]:
    """All that a file may import, also inside functions and by `import_module`: its name there, and its whole name."""
    try:
        tree = _parse(file)
    except KdhpcError:
        return  # it may be for a newer Python, and importing it reports that
    package = module.split(".") if file.stem == "__init__" else module.split(".")[:-1]
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((alias.asname or alias.name, alias.name) for alias in names)
            case ast.ImportFrom(module=base, names=names, level=level):
                start = package[: len(package) + 1 - level] if level else []
                for alias in names:
                    yield alias.asname or alias.name, ".".join(filter(None, [*start, base, alias.name]))
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield "", ".".join([*package, name[1:]]) if name.startswith(".") else name


def annotated_class(reference: str, attribute: str, seen: tuple[str, ...] = ()) -> str | None:
    """The class that a user's class, or a base class of theirs, gives as the type of `attribute`. Nothing is run."""
    if is_built_in(reference) or reference in seen:
        return None
    (module, name), source = _split(reference), plugin_source(reference)
    imported = dict(_imports(module, source))

    def resolved(written: str) -> str:
        first, dot, rest = written.strip("'").partition("[")[0].partition(".")
        whole = f"{imported.get(first, first)}.{rest}" if dot else imported.get(first, f"{module}.{first}")
        return ":".join(whole.rsplit(".", 1))

    candidates = [resolved(name)]  # a package may only hand the class on
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.ClassDef) and node.name == name:
            for line in node.body:
                if isinstance(line, ast.AnnAssign) and ast.unparse(line.target) == attribute:
                    return resolved(ast.unparse(line.annotation))
            candidates = [resolved(ast.unparse(base)) for base in node.bases]
    own = (one for one in candidates if one.partition(":")[0] in plugin_modules(reference))
    return next(filter(None, (annotated_class(one, attribute, (*seen, reference)) for one in own)), None)


def require_defined(reference: str) -> None:
    """Catches a misspelt name without running the module, which may need a GPU."""
    source, name = plugin_source(reference), _split(reference)[1]
    words = set(re.findall(r"import \*|\w+", source.read_text(encoding="utf-8"))) if source.suffix == ".py" else {name}
    if not {name, "import *", "__getattr__"} & words:
        raise KdhpcError(f"{source} defines no '{name}'.")


def load_plugin(reference: str) -> Any:
    module, name = _split(reference)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise KdhpcError(f"Cannot load '{reference}': {error}") from error
