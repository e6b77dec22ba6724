"""Converts dataclasses to and from JSON documents whose keys are part of a released format."""

from collections.abc import Mapping
from dataclasses import Field, field, fields, is_dataclass
from datetime import date
from pathlib import PurePath
from typing import Any

_KEY = "nightscore.key"


def stored_as(key: str, **field_options: Any) -> Any:
    """Declare a dataclass field that documents store under `key` instead of under its name."""
    return field(metadata={_KEY: key}, **field_options)


def to_document(value: Any) -> Any:
    """Return `value` as JSON types. Dataclasses become dictionaries; dates and paths, strings."""
    if is_dataclass(value) and not isinstance(value, type):
        return {_get_key(item): to_document(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_document(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_document(item) for item in value]
    return str(value) if isinstance(value, date | PurePath) else value


def from_document[T](data_class: type[T], document: Mapping[str, Any], **overrides: Any) -> T:
    """Build a `data_class` from `document`, ignoring the keys that it has no field for.

    Values are not converted. Pass dates and nested dataclasses as `overrides`, by field name.
    """
    assert is_dataclass(data_class)
    keys = {item.name: _get_key(item) for item in fields(data_class)}
    values = {name: document[key] for name, key in keys.items() if key in document}
    return data_class(**values | overrides)


def _get_key(item: Field[Any]) -> str:
    return item.metadata.get(_KEY, item.name)
