"""Derives one schema for all days of a window."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date

import pyarrow as pa

from nightscore.tables.formats.text import SchemalessFormat
from nightscore.tables.source import CATEGORY_CODE_TYPE, Source

type Sources = Mapping[date | None, Source]  # ordered by day; undated data has the single key None


def iter_schemas(sources: Iterable[Source]) -> Iterator[pa.Schema]:
    """Yield the schema of each of `sources`, skipping those with no bytes."""
    for source in sources:
        if source.listing.size:
            yield source.schema()


def get_window_schema(sources: Sources, columns: Sequence[str] = ()) -> pa.Schema:
    """Return the newest day's schema. A column that is all null there takes an earlier day's type.

    `columns` names the columns that the caller will read, which a sparse format may not list.
    """
    untyped_columns = dict.fromkeys(columns)
    newest_first = [source.with_column_types(untyped_columns) for source in sources.values()][::-1]
    schemas = iter_schemas(newest_first)
    newest_schema = next(schemas, None)
    fields = list(newest_first[0].schema() if newest_schema is None else newest_schema)
    while any(pa.types.is_null(field.type) for field in fields):
        earlier_schema = next(schemas, None)
        if earlier_schema is None:
            break
        fields = _fill_null_types(fields, earlier_schema)
    if not isinstance(newest_first[0].format.base_format, SchemalessFormat):
        return pa.schema(fields)
    # A text file's types are inferred from its first rows, so a null column may have values later.
    # A day full of "#REF!" must raise an error, not turn the earlier days' numbers into levels.
    oldest_schema = next(iter_schemas(reversed(newest_first[1:])), ())
    oldest_types = {field.name.casefold(): field.type for field in oldest_schema}

    def reconcile_type(field: pa.Field) -> pa.DataType:
        types = (oldest_types.get(field.name.casefold()), field.type)
        if field.type == pa.null() or types == (pa.float64(), pa.string()):
            return pa.float64()
        # One day's codes may happen to have no leading zero.
        return CATEGORY_CODE_TYPE if types == (CATEGORY_CODE_TYPE, pa.float64()) else field.type

    return pa.schema(field.with_type(reconcile_type(field)) for field in fields)


def unify_types(sources: Sources, columns: Sequence[str]) -> Sources:
    """Make every text file in `sources` read `columns` with the same types."""
    schema = get_window_schema(sources, columns)
    types_by_name = {field.name.casefold(): field.type for field in schema}
    column_types = {name: types_by_name.get(name.casefold()) for name in columns}
    return {day: source.with_column_types(column_types) for day, source in sources.items()}


def _fill_null_types(fields: list[pa.Field], schema: pa.Schema) -> list[pa.Field]:
    types_by_name = {field.name.casefold(): field.type for field in schema}
    return [
        field.with_type(types_by_name.get(field.name.casefold(), field.type))
        if pa.types.is_null(field.type)
        else field
        for field in fields
    ]
