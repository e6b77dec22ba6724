"""Parses YAML into typed settings, with errors that name the file, the key and the fix."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, YAMLError

from nightscore.config.locations import check_template
from nightscore.errors import SettingsError, suggest_name

_MAX_FILE_BYTES = 1 << 20
_MAX_EXPANDED_CHARACTERS = 4 << 20
_MAX_REPORTED_ERRORS = 5


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def suggest_key(cls, key: str) -> str:
        """Return a sentence that tells the user what to write instead of the unknown `key`."""
        return suggest_name(key, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw_value: Any) -> Any:
        for key in raw_value if isinstance(raw_value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {cls.suggest_key(str(key))}")
        return raw_value


def check_name(name: str) -> str:
    """Return the model's or job's `name` if it is valid for columns, paths and Airflow tasks."""
    if re.fullmatch(r"\w[\w-]{0,99}", name, re.ASCII):
        return name
    hint = " For catalog.schema.name, set registry.model_prefix." if "." in name else ""
    raise ValueError(f"{name!r} is not a valid name. Use letters, digits, _ and -.{hint}")


def parse_days(raw_value: Any) -> int:
    """Return the number of days in a `raw_value` such as 14, 14d or 2w."""
    match = re.fullmatch(r"(\d{1,5}) ?(d|days?|w|weeks?)?", str(raw_value).strip().lower())
    if not match:
        raise ValueError(f"{raw_value!r} is not a number of days. Write it as 14d or 2w.")
    is_weeks = (match[2] or "d").startswith("w")
    return int(match[1]) * (7 if is_weeks else 1)


def _wrap_scalar(raw_value: Any) -> Any:
    return [raw_value] if isinstance(raw_value, str | int | float) else raw_value


def _check_unique(names: list[str]) -> list[str]:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{name!r} is listed twice. Remove one.")
    return names


Name = Annotated[str, AfterValidator(check_name)]
Days = Annotated[int, BeforeValidator(parse_days)]
Template = Annotated[str, AfterValidator(check_template)]
Names = Annotated[list[str], BeforeValidator(_wrap_scalar), AfterValidator(_check_unique)]


def read_yaml(path: Path) -> Any:
    """Return the YAML document in the file at `path`."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} is too large for settings: the limit is 1 MB. Check it.")
        return _parse_yaml(path.read_bytes(), path)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        position = getattr(error, "problem_mark", None)
        location = f"{path}, line {position.line + 1}" if position else path
        cause = getattr(error, "problem", None) or error
        raise SettingsError(
            f"{location} is not valid YAML: {cause}. A path with {{date}} may need quotes."
        ) from error


def _parse_yaml(text: bytes | str, source: object) -> Any:
    """Parse YAML 1.2, in which `yes` is text, `1e-6` is a number, and a repeated key is invalid."""

    @cache
    def measure_expanded(node: Node) -> int:
        if isinstance(node, MappingNode):
            return 1 + sum(map(measure_expanded, chain.from_iterable(node.value)))
        if isinstance(node, SequenceNode):
            return 1 + sum(map(measure_expanded, node.value))
        return 1 + len(node.value)

    parser = YAML(typ="safe", pure=True)
    root = parser.compose(text)
    if root is None:
        return None
    # Nested aliases grow exponentially, so the file size is no bound.
    if measure_expanded(root) > _MAX_EXPANDED_CHARACTERS:
        raise SettingsError(
            f"The YAML aliases in {source} expand to more than {_MAX_EXPANDED_CHARACTERS >> 20} "
            "MB. Remove the nested aliases."
        )
    return parser.constructor.construct_document(root)


def apply_assignments(document: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Apply `assignments` of the form `key.subkey=value` to `document`, and return it.

    A value is parsed as YAML, and null removes the key.
    """
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        *parents, key = path.strip().split(".")
        if not equals or not key:
            raise SettingsError(f"{assignment!r} is not KEY=VALUE, as in params.max_depth=8.")
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise SettingsError(f"{assignment!r}: {parent} has no keys. Set it as a whole.")
        section.pop(key, None)
        if (value := _parse_value(text, path)) is not None:
            section[key] = value
    return document


def _parse_value(text: str, key: str) -> Any:
    if len(text) == 1 and not text.isalnum():  # a separator such as | has its own meaning in YAML
        return text
    try:
        return _parse_yaml(text, key)
    except YAMLError, ValueError, TypeError, RecursionError:
        return text


def validate_settings[S: Settings](settings_class: type[S], document: Any, source: object) -> S:
    """Return `document` as a `settings_class`. Error messages start with `source`."""
    try:
        return settings_class.model_validate({} if document is None else document)
    except ValidationError as error:
        messages = dict.fromkeys(map(_format_error, error.errors()[:_MAX_REPORTED_ERRORS]))
        raise SettingsError("\n".join(f"{source}: {message}" for message in messages)) from None


def _format_error(error: ErrorDetails) -> str:
    key = ".".join(str(part) for part in error["loc"] if not str(part).startswith("["))
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    text = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        text = "expected `key: value` lines"
    if error["type"] != "value_error":
        value = error["input"]
        actual = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
        text = f"{text[0].lower()}{text[1:]}, but found {actual}."
    return f"{key}: {text}" if key else text
