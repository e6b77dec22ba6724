"""Parses the SQL predicates of `where` settings with DuckDB, and rejects all but expressions."""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from nightscore.errors import SettingsError, suggest_name, summarize_error

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, Expression

_MAX_PREDICATE_LENGTH = 20_000
# Expression classes in DuckDB's syntax tree. Subqueries, windows and parameters are not among them.
_ALLOWED_CLASSES = {
    *("BETWEEN", "CASE", "CAST", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT"),
    *("FUNCTION", "OPERATOR", "TYPE"),
}
# The result of each function depends on its arguments alone, and so not on the time or the batch.
_FUNCTIONS = {
    *("abs", "ceil", "floor", "greatest", "if", "least", "ln", "mod", "nullif", "round", "sqrt"),
    *("concat", "contains", "ends_with", "left", "length", "lower", "ltrim", "regexp_matches"),
    *("replace", "right", "rtrim", "split_part", "starts_with", "substr", "substring", "trim"),
    *("date_diff", "date_part", "date_trunc", "day", "hour", "isodow", "month", "upper", "year"),
}
# The parser rewrites syntax such as LIKE ... ESCAPE and INTERVAL to these functions.
_SYNTAX_FUNCTIONS = {
    *("like_escape", "not_like_escape", "ilike_escape", "not_ilike_escape", "regexp_full_match"),
    *("to_days", "to_hours", "to_minutes", "to_months", "to_weeks", "to_years", "trunc"),
}
_CLOCK_KEYWORDS = {
    *("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
}


@cache
def _connect() -> DuckDBPyConnection:
    import duckdb

    return duckdb.connect(
        config={
            "threads": "1",  # a query then runs on the calling thread, and keeps the row order
            "enable_external_access": "false",
            "autoinstall_known_extensions": "false",
            "autoload_known_extensions": "false",
        }
    )


def open_cursor() -> DuckDBPyConnection:
    """Return a cursor for one thread. Its database can reach no file and no network."""
    return _connect().cursor()


@lru_cache
def compile_predicate(predicate: str) -> Expression:
    """Return an expression that is 1 in the rows for which `predicate` is true, and else 0."""
    import duckdb

    parse_predicate(predicate)  # also when it comes from a model file, which may have been edited
    return duckdb.SQLExpression(f"(({predicate}\n) IS TRUE)::UTINYINT")


@lru_cache
def parse_predicate(predicate: str) -> tuple[str, ...]:
    """Return the columns that `predicate` reads. Raise unless it is a row-wise SQL expression."""
    if len(predicate) > _MAX_PREDICATE_LENGTH:
        raise SettingsError(
            f"`where` has {len(predicate):,} characters, and the limit is "
            f"{_MAX_PREDICATE_LENGTH:,}. Compute the condition upstream, as a column."
        )
    # Text that parses both with and without parentheses cannot close them or add a clause.
    _parse_select(predicate, f"SELECT {predicate}")
    expression = _parse_select(predicate, f"SELECT ({predicate}\n)")
    columns: dict[str, str] = {}
    for node in _iter_expressions(expression):
        if reason := _get_rejection_reason(node):
            raise SettingsError(f"`where` is {predicate!r}, which {reason}")
        for name in node.get("column_names", ()):
            columns.setdefault(name.casefold(), name)
    if not columns:
        raise SettingsError(
            f"`where` is {predicate!r}, which reads no column. Write a condition such as "
            "plan <> 'free'."
        )
    return tuple(columns.values())


def _parse_select(predicate: str, query: str) -> Any:
    with open_cursor() as cursor:
        # Binding a parameter would import pandas.
        literal = query.replace("'", "''").replace("\0", " ")
        [(text,)] = cursor.sql(f"SELECT json_serialize_sql('{literal}')").fetchall()
    tree = json.loads(text)
    if tree["error"] or len(tree["statements"]) != 1:
        cause = summarize_error(ValueError(tree.get("error_message", "it has several statements")))
        raise SettingsError(
            f"`where` is {predicate!r}, which is not one SQL expression ({cause}). Write a "
            "condition such as plan <> 'free' AND tenure_days >= 30."
        )
    return tree["statements"][0]["node"].get("select_list")


def _iter_expressions(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += reversed(node)
        elif isinstance(node, dict):
            if "class" in node:
                yield node
            pending += reversed(node.values())


def _get_rejection_reason(node: dict[str, Any]) -> str | None:
    if node["class"] not in _ALLOWED_CLASSES:
        return f"contains a {node['class'].lower()} expression. Use only the row's own columns."
    names = node.get("column_names", ())
    if len(names) > 1:
        name = ".".join(names)
        return f'contains the qualified name {name}. If that is one column, write "{name}".'
    if names and names[0].lower() in _CLOCK_KEYWORDS:
        return f"uses {names[0]}, so a rerun would select other rows. Use a date column instead."
    if node["class"] == "FUNCTION" and not node["is_operator"]:
        name = node["function_name"].lower()
        if name not in _FUNCTIONS | _SYNTAX_FUNCTIONS:
            return (
                f"calls the unsupported function {name}. {suggest_name(name, sorted(_FUNCTIONS))}"
            )
    return None
