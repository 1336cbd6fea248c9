"""Users' own code, named as `package.module:name` and found from the working directory or on the Python path."""

import importlib
import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError


def _split(reference: str) -> tuple[str, str]:
    module, _, name = reference.partition(":")
    if not all(word.isidentifier() for word in [*module.split("."), name]):
        raise KdhpcError(f"'{reference}' is not an import path such as my_package.my_module:name.")
    return module, name


def plugin_source(reference: str) -> Path:
    """The file that defines a plug-in, found without running it."""
    search, origin = [os.getcwd(), *sys.path], None
    for word in _split(reference)[0].split("."):
        found = PathFinder.find_spec(word, search)
        if found is None:
            raise KdhpcError(f"The module of '{reference}' is neither in {os.getcwd()} nor on the Python path.")
        search, origin = list(found.submodule_search_locations or []), found.origin
    if origin is None:
        raise KdhpcError(f"'{reference}' names a folder, not a module.")
    return Path(origin)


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
