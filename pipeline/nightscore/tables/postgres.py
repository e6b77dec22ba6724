"""Replaces one date's rows of a Postgres table in one transaction, with a binary COPY."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from itertools import chain
from typing import Any

import pyarrow as pa

from nightscore.config.delivery import PostgresSettings
from nightscore.errors import ServiceError, SettingsError, summarize_error
from nightscore.tables.sinks.base import DATE_COLUMN

_MAX_IDENTIFIER_BYTES = 63  # Postgres truncates longer names without an error
_CONNECT_TIMEOUT_SECONDS = 15
_STAGING_TABLE = "nightscore_staging"


class PostgresTable:
    """The table `name`, on the connection of `cursor`. Create one with `connect_postgres`."""

    def __init__(self, cursor: Any, name: str) -> None:
        self._cursor = cursor
        self._parts = name.split(".")
        self._sql_name = ".".join(map(_quote_identifier, self._parts))

    def check_access(self) -> None:
        """Raise unless the table accepts deletes and inserts, or its schema allows creating it."""
        if self._read_column_types(self._sql_name):
            query = (
                "SELECT bool_and(has_table_privilege($1::text, name)) "
                "FROM unnest(ARRAY['SELECT', 'INSERT', 'DELETE']) name"
            )
            argument = self._sql_name
        else:
            query = (
                "SELECT has_schema_privilege(coalesce(nullif($1, ''), current_schema()), 'CREATE')"
            )
            argument = "".join(self._parts[:-1])
        if not self._query(query, argument)[0][0]:
            raise SettingsError(
                f"The database user may not write {self._sql_name}. Grant SELECT, INSERT and "
                "DELETE on the table, or CREATE on its schema."
            )

    def lock_day(self, day: date) -> None:
        """Wait for other deliveries of `day`. The lock lasts until the connection closes."""
        self._query("SELECT pg_advisory_lock(hashtext($1))::text", f"{self._sql_name} {day}")

    @contextmanager
    def replace_day(self, day: date, batches: Iterable[pa.RecordBatch]) -> Iterator[int]:
        """Replace the rows of `day` with `batches`, which must not be empty.

        Yields the number of loaded rows, and commits if the block ends without an exception.
        """
        dated_batches = (_add_date_column(batch, day) for batch in batches)
        first_batch = next(dated_batches)
        has_same_types = self._prepare_table(first_batch.schema)
        reader = pa.RecordBatchReader.from_batches(
            first_batch.schema, chain([first_batch], dated_batches)
        )
        self._cursor.execute("BEGIN")
        self._cursor.execute(f"DELETE FROM {self._sql_name} WHERE \"{DATE_COLUMN}\" = '{day}'")
        if has_same_types:
            schema_name = self._query(
                "SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = "
                "relnamespace WHERE pg_class.oid = to_regclass($1)",
                self._sql_name,
            )[0][0]
            row_count = self._cursor.adbc_ingest(
                self._parts[-1], reader, "append", db_schema_name=schema_name
            )
        else:  # a binary COPY converts nothing, so Postgres casts from the staging table
            row_count = self._cursor.adbc_ingest(_STAGING_TABLE, reader, "append", temporary=True)
            columns = ", ".join(map(_quote_identifier, first_batch.schema.names))
            self._cursor.execute(
                f"INSERT INTO {self._sql_name} ({columns}) SELECT * FROM pg_temp.{_STAGING_TABLE}"
            )
        yield row_count
        self._cursor.execute("COMMIT")

    def _prepare_table(self, schema: pa.Schema) -> bool:
        """Create the table or add its missing columns. Returns whether all types match `schema`.

        This is a transaction of its own, because ALTER TABLE blocks readers until it commits.
        """
        for name in schema.names:
            _quote_identifier(name)
        self._cursor.adbc_ingest(_STAGING_TABLE, schema.empty_table(), "create", temporary=True)
        types = self._read_column_types(f"pg_temp.{_STAGING_TABLE}")
        self._cursor.execute("BEGIN")
        self._query("SELECT pg_advisory_xact_lock(hashtext($1))::text", self._sql_name)
        existing = self._read_column_types(self._sql_name)
        new_columns = [f"{_quote_identifier(n)} {types[n]}" for n in types if n not in existing]
        if not existing:
            self._cursor.execute(f"CREATE TABLE {self._sql_name} ({', '.join(new_columns)})")
            self._cursor.execute(f'CREATE INDEX ON {self._sql_name} USING brin ("{DATE_COLUMN}")')
        elif DATE_COLUMN not in existing:
            raise SettingsError(
                f"The table {self._sql_name} has no column {DATE_COLUMN!r}, so it is not a table "
                "of scores. Name a new table in deliver.postgres.table."
            )
        elif new_columns:
            changes = ", ".join(f"ADD COLUMN {column}" for column in new_columns)
            self._cursor.execute(f"ALTER TABLE {self._sql_name} {changes}")
        self._cursor.execute("COMMIT")
        return all(existing.get(name, sql_type) == sql_type for name, sql_type in types.items())

    def _read_column_types(self, sql_name: str) -> dict[str, str]:
        query = (
            "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute "
            "WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )
        return dict(self._query(query, sql_name))

    def _query(self, query: str, argument: str) -> list[Any]:
        self._cursor.execute(query, (argument,))
        return self._cursor.fetchall()


@contextmanager
def connect_postgres(settings: PostgresSettings) -> Iterator[PostgresTable]:
    """Connect to the table that `settings` names. No error message contains the URI."""
    try:
        from adbc_driver_postgresql import dbapi
    except ImportError:
        raise SettingsError("deliver.postgres needs nightscore's `postgres` extra.") from None
    uri = os.environ.get(settings.uri_env)
    if not uri:
        raise SettingsError(
            f"The environment variable {settings.uri_env} is not set. Set it to "
            "postgresql://user:password@host:port/database."
        )
    os.environ.setdefault("PGCONNECT_TIMEOUT", str(_CONNECT_TIMEOUT_SECONDS))
    try:
        connection = dbapi.connect(re.sub(r"^(\w+)\+\w+:", r"\1:", uri), autocommit=True)
    except dbapi.Error as error:
        # libpq's other messages quote the part of the URI that it could not parse or resolve.
        match = re.search(r"connection to server (?:at|on) .*? failed: (.*)", str(error))
        cause = match[1].rstrip(".") if match else "the URI is invalid, or its host is unknown"
        raise ServiceError(
            f"Cannot connect to the database in {settings.uri_env}: {cause}."
        ) from None
    try:
        with connection, connection.cursor() as cursor:
            yield PostgresTable(cursor, settings.table)
    except dbapi.Error as error:
        raise ServiceError(
            f"Postgres failed on the table {settings.table}: {summarize_error(error)}."
        ) from error


def _add_date_column(batch: pa.RecordBatch, day: date) -> pa.RecordBatch:
    return batch.append_column(DATE_COLUMN, pa.repeat(pa.scalar(day), len(batch)))


def _quote_identifier(name: str) -> str:
    if len(name.encode()) > _MAX_IDENTIFIER_BYTES:
        raise SettingsError(
            f"The name {name!r} exceeds Postgres' limit of {_MAX_IDENTIFIER_BYTES} bytes. "
            "Use a shorter one."
        )
    return '"' + name.replace('"', '""') + '"'
