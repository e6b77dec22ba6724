"""Lists and reads files through Spark's Hadoop connectors, where Arrow cannot reach them."""

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from nightscore.errors import redact_secrets
from nightscore.execution.spark.session import is_remote
from nightscore.tables.files import DataFile, create_incomplete_error, create_no_data_file_error
from nightscore.tables.layout import (
    check_no_enclosing_table,
    is_temporary_file,
    is_visible,
    select_data_files,
)
from nightscore.tables.partitions import get_partition_values, infer_partition_schema
from nightscore.tables.source import ColumnTypes

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def read_hadoop_parquet(spark: SparkSession, location: str, column_types: ColumnTypes) -> DataFrame:
    """Read the Parquet files at `location` that the file route would read.

    Partition columns get the file route's types for `column_types`, not those that Spark infers.
    """
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import StructField, StructType

    files = list_hadoop_files(spark, location)
    if not files or "" in files:  # a single file, a glob, or an error that Spark will report
        return spark.read.parquet(location)
    data_paths = _select_data_files(spark, location, files)
    partition_schema = infer_partition_schema(get_partition_values("", data_paths), column_types)
    # Spark takes longer to list many explicit paths, so they are given only where they matter.
    has_plain_subdirectories = not partition_schema.names and "/" in data_paths[0]
    paths = [_escape_glob(location)]
    if has_plain_subdirectories or len(data_paths) < sum(map(is_visible, files)):
        paths = [_escape_glob(files[path].path) for path in data_paths]
    if not partition_schema.names:
        return spark.read.parquet(*paths)
    reader = spark.read.option("basePath", location)
    fields = [
        StructField(field.name, from_arrow_type(partition_schema.field(field.name).type))
        if field.name in partition_schema.names
        else field
        for field in reader.parquet(*paths).schema
    ]
    return reader.schema(StructType(fields)).parquet(*paths)


def _select_data_files(spark: SparkSession, location: str, files: dict[str, DataFile]) -> list[str]:
    display_name = redact_secrets(location)

    def contains_file(directory: str, suffix: str) -> bool:
        return has_matching_file(spark, f"{_escape_glob(directory)}/*{suffix}")

    check_no_enclosing_table(display_name, location.rstrip("/"), contains_file)
    if any(map(is_temporary_file, files)):
        raise create_incomplete_error(display_name)
    sizes = {path: file.size for path, file in files.items()}
    paths = select_data_files(display_name, sizes, lambda path: _read_file(spark, files[path].path))
    if not paths:
        raise create_no_data_file_error(display_name)
    return sorted(paths)


def list_hadoop_files(spark: SparkSession, location: str) -> dict[str, DataFile]:
    """Return all files below `location` by relative path, which is "" if it is itself a file.

    Spark Connect exposes no JVM, so there the result lacks the files that Spark hides.
    """
    if is_remote(spark):
        return _list_visible_files(spark, location)
    filesystem, root = _open_hadoop_path(spark, location)
    if not filesystem.exists(root):
        return {}
    files = {}
    pending = [("", filesystem.getFileStatus(root))]
    while pending:
        relative_path, status = pending.pop()
        path = f"{location.rstrip('/')}/{relative_path}".rstrip("/")
        if status.isDirectory():
            for child in filesystem.listStatus(status.getPath()):
                pending.append((f"{relative_path}/{child.getPath().getName()}".lstrip("/"), child))
        else:
            modified_ns = status.getModificationTime() * 1_000_000
            files[relative_path] = DataFile(path, status.getLen(), modified_ns)
    return files


def has_matching_file(spark: SparkSession, pattern: str) -> bool:
    """Return whether any file, hidden or not, matches the glob `pattern` in `spark`."""
    from pyspark.errors import AnalysisException

    try:
        spark.read.format("binaryFile").load(pattern).inputFiles()
    except AnalysisException:
        return False
    return True


def _escape_glob(path: str) -> str:
    """Return a Hadoop glob that matches only `path`."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)


def _list_visible_files(spark: SparkSession, location: str) -> dict[str, DataFile]:
    from pyspark.errors import AnalysisException

    reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    try:
        rows = reader.load(_escape_glob(location)).select("_metadata.file_path", "length").collect()
    except AnalysisException:
        return {}
    root = location.rstrip("/")
    root_length = len(urlsplit(root).path)
    files = {}
    for uri, size in rows:
        relative_path = unquote(urlsplit(uri).path)[root_length:].lstrip("/")
        files[relative_path] = DataFile(f"{root}/{relative_path}".rstrip("/"), size, 0)
    return files


def _open_hadoop_path(spark: Any, location: str) -> tuple[Any, Any]:
    path = spark._jvm.org.apache.hadoop.fs.Path(location)
    return path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()), path


def _read_file(spark: SparkSession, location: str) -> bytes:
    filesystem, path = _open_hadoop_path(spark, location)
    stream = filesystem.open(path)
    try:
        return bytes(stream.readAllBytes())
    finally:
        stream.close()
