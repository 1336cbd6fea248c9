"""From a YAML file and command-line overrides to checked settings, or to one message that says what is wrong."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from kdhpc.errors import KdhpcError

Schema = TypeVar("Schema", bound=BaseModel)
DISPLACES = {"epochs": "steps", "model": "arm", "arm": "model"}  # an earlier setting that would silently outrank it


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number and 12:00:00 as text. Refuses a repeated key, which would silently replace the first."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and ":" in value:  # YAML 1.1 would read a time as a number in base 60
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is repeated", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^-?\d+\.?\d*[eE][-+]\d+$"), list("-0123456789"))


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KdhpcError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise KdhpcError(f"{source}: not valid YAML: {error}") from None


def merged(base: Any, changes: Any) -> Any:
    """`changes` laid over `base`, section by section."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return _laid_over(base, {key: merged(base.get(key), value) for key, value in changes.items()})


def _laid_over(section: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    displaced = {
        DISPLACES[key] for key, value in changes.items() if key in DISPLACES and isinstance(value, str | int | float)
    }
    return {key: value for key, value in section.items() if key not in displaced} | changes


def with_setting(section: Any, dotted: str, value: Any) -> Any:
    """A copy of `section` in which the setting at KEY.PATH is `value`."""
    key, _, rest = dotted.partition(".")
    if isinstance(section, int | float):  # a loss given by its weight alone
        section = {"weight": section}
    section = section if isinstance(section, dict) else {}
    return _laid_over(section, {key: with_setting(section.get(key), rest, value) if rest else value})


def read_settings(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    try:
        settings = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise KdhpcError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise KdhpcError(f"{path} must hold settings, as lines of `key: value`.")
    for override in overrides:
        dotted, equals, text = override.partition("=")
        if not (dotted and equals):
            raise KdhpcError(f"'{override}' is not an override. Write KEY.PATH=VALUE, such as train.lr=2e-5.")
        settings = with_setting(settings, dotted, _parse(text, override))
    return settings


def validate(schema: type[Schema], settings: dict[str, Any], source: Path | str) -> Schema:
    try:
        return schema.model_validate(settings)
    except ValidationError as errors:
        error = errors.errors()[0]
    # Pydantic puts the names of a union's members among the keys.
    keys = [str(key) for key in error["loc"] if not re.search(r"\[|^(constrained-)?(str|int|float|bool)$", str(key))]
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "is required."
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"must be a section of `key: value` settings, not {error['input']!r}."
    else:
        problem = f"{error['msg']}, not {error['input']!r}."
    raise KdhpcError(": ".join(filter(None, [str(source), ".".join(keys), problem])))


def load_settings(schema: type[Schema], path: Path, overrides: Sequence[str] = ()) -> Schema:
    return validate(schema, read_settings(path, overrides), path)
