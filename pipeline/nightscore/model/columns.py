"""Case-insensitive column lookup, with Spark's rules."""

from collections.abc import Iterable, Sequence

from nightscore.errors import DataError, suggest_name


def find_columns(names: Sequence[str], available: Sequence[str]) -> list[int]:
    """Return the index in `available` of each of `names`. An exact match wins over another case.

    As a last resort, an underscore in a name matches a space in a column.
    Raises DataError if a name matches no column or more than one.
    """
    indices = {name: index for index, name in enumerate(available)}
    is_unique = len(indices) == len(available)
    return [
        indices[name] if is_unique and name in indices else _find_column(name, available)
        for name in names
    ]


def resolve_column_names(names: Iterable[str], available: Sequence[str]) -> list[str]:
    """Return `names` in the letter case that they have in `available`."""
    return [available[index] for index in find_columns(list(names), available)]


def _find_column(name: str, available: Sequence[str]) -> int:
    matches = [index for index, column in enumerate(available) if column == name]
    if not matches:
        folded = name.casefold()
        matches = [index for index, column in enumerate(available) if column.casefold() == folded]
    if not matches:  # LightGBM stores feature names with underscores in place of spaces
        columns = [column.replace(" ", "_").casefold() for column in available]
        matches = [index for index, column in enumerate(columns) if column == name.casefold()]
    if not matches:
        raise DataError(f"Column {name!r} is missing. {suggest_name(name, available)}")
    if len(matches) > 1:
        raise DataError(
            f"{len(matches)} columns are called {name!r}. Keep one, and rename the others."
        )
    return matches[0]
