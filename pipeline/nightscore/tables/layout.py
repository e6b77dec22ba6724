"""Decides which files below a directory are a table's rows. Both routes use these rules.

Wherever Spark reads a directory and these rules accept it, they select the same files. A layout in
which Spark would silently skip data files, or read superseded ones, is rejected.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping

from nightscore.errors import DataError, IncompleteInputError

DELTA_LOG = "_delta_log"
# Files that show that a table format, and not the directory listing, decides what the rows are.
_TABLE_FORMAT_PATTERN = re.compile(
    rf"(^|/)(({DELTA_LOG}|\.hoodie|_spark_metadata)/"  # Delta, Hudi, Structured Streaming
    r"|\.hoodie_partition_metadata"
    r"|metadata/[^/]+\.metadata\.json$"  # Iceberg
    r"|(base|delta_\d{7})_\d{7}[_/])"  # Hive ACID
)
_DATABRICKS_MARKER_PATTERN = re.compile(r"_(?P<state>started|committed)_(?P<id>[^.]+)")
_DATABRICKS_FILE_PATTERN = re.compile(r"-tid-(?P<id>\d+)-")


def select_data_files(
    location: str, sizes: Mapping[str, int], read_file: Callable[[str], bytes]
) -> list[str]:
    """Return the paths of the data files among all files below the directory `location`.

    `sizes` has each file's size by its relative path, and `read_file` reads such a path.
    """
    if any(map(_TABLE_FORMAT_PATTERN.search, sizes)):
        raise _create_table_format_error(f"{location} contains")
    # EMR writes an empty `<name>_$folder$` to mark a directory.
    visible_paths = [path for path in sizes if is_visible(path) and not path.endswith("_$folder$")]
    paths = [path for path in visible_paths if sizes[path]]  # Spark skips empty files
    if visible_paths and not paths:  # a truncated day must not count as a missing one
        raise DataError(
            f"Cannot read {location.rstrip('/')}/{min(visible_paths)}: the file is empty, and the "
            "input has no other data file. Write it again."
        )
    paths = _drop_uncommitted_files(location, paths, sizes, read_file)
    _check_directory_structure(location, paths)
    return paths


def check_no_enclosing_table(
    location: str, directory: str, contains_file: Callable[[str, str], bool]
) -> None:
    """Raise if `directory` is a partition of a Hudi, Iceberg or streaming table.

    `contains_file` takes a directory and a file name suffix. Errors name `location`.
    """
    log_directories = []
    while "=" in posixpath.basename(directory):
        directory = posixpath.dirname(directory)
        log_directories += [(f"{directory}/.hoodie", ""), (f"{directory}/_spark_metadata", "")]
    if posixpath.basename(directory) == "data":
        log_directories.append((f"{posixpath.dirname(directory)}/metadata", ".metadata.json"))
    if any(contains_file(path, suffix) for path, suffix in log_directories):
        raise _create_table_format_error(f"{location} is part of")


def is_temporary_file(relative_path: str) -> bool:
    """Return whether the file at `relative_path` shows that Spark or Hadoop is still writing."""
    return any(
        name.startswith(("_temporary", ".spark-staging")) or name.endswith("._COPYING_")
        for name in relative_path.split("/")
    )


def _create_table_format_error(subject: str) -> DataError:
    return DataError(
        f"{subject} a table with a transaction log, so its files are not its rows. Give a Delta "
        "table's own path, or read any other table through Spark's catalog."
    )


def is_visible(relative_path: str) -> bool:
    """Return whether Spark lists the file at `relative_path`."""
    return not any(
        name.startswith(".") or (name.startswith("_") and "=" not in name)
        for name in relative_path.split("/")
    )


def _drop_uncommitted_files(
    location: str, paths: list[str], all_paths: Iterable[str], read_file: Callable[[str], bytes]
) -> list[str]:
    """Apply Databricks' commit protocol, whose markers are in the directory of the data files.

    A write creates `_started_<id>`, then files with `-tid-<id>-` in their names, and then
    `_committed_<id>`, which lists the files that it added and those that it replaced.
    """
    transactions = set()
    added_paths: set[str] = set()
    removed_paths: set[str] = set()
    for path in all_paths:
        directory, _, name = path.rpartition("/")
        marker = _DATABRICKS_MARKER_PATTERN.fullmatch(name)
        if not marker:
            continue
        transactions.add((directory, marker["id"]))
        if marker["state"] == "committed":
            try:
                commit = json.loads(read_file(path))
                added_paths.update(posixpath.join(directory, file) for file in commit["added"])
                removed_paths.update(posixpath.join(directory, file) for file in commit["removed"])
            except (ValueError, LookupError, TypeError) as error:
                raise IncompleteInputError(
                    f"The commit marker {path} in {location} is incomplete. Try again when its "
                    "writer has finished."
                ) from error
    if not transactions:
        return paths

    def is_committed(path: str) -> bool:
        directory, _, name = path.rpartition("/")
        match = _DATABRICKS_FILE_PATTERN.search(name)
        return path in added_paths or not match or (directory, match["id"]) not in transactions

    return [path for path in paths if path not in removed_paths and is_committed(path)]


def _check_directory_structure(location: str, paths: Collection[str]) -> None:
    """Reject files at different partition levels, such as a `backup/` next to the data files."""
    example_paths = {path.rpartition("/")[0]: path for path in paths}
    by_structure = {_get_structure(directory): path for directory, path in example_paths.items()}
    if len(by_structure) > 1:
        first_path, second_path, *_ = sorted(by_structure.values())
        raise DataError(
            f"{location} has data files at different directory levels, such as {first_path} and "
            f"{second_path}. Spark would not read both. Move the stray files out of the input, or "
            "start their name or their directory's with an underscore."
        )


def _get_structure(directory: str) -> tuple[str | None, ...]:
    """Return the partition column of each level of `directory`, or None for a plain level."""
    levels = [
        name.partition("=")[0].casefold() if "=" in name else None
        for name in directory.split("/")
        if name
    ]
    if not any(levels):
        return (None,) if levels else ()
    while levels[-1] is None:  # Spark reads the subdirectories of a partition, which Hive creates
        levels.pop()
    return tuple(levels)
