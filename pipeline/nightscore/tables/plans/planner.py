"""Proves from Spark's physical plan that a DataFrame only selects columns and files.

Spark removes a filter from the plan when whole partitions satisfy it. A plan that consists of a
scan and projections of unchanged columns therefore returns exactly the rows of the scan's files.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from nightscore.errors import DataError, summarize_error
from nightscore.execution.base import Executor
from nightscore.execution.spark.session import is_remote, quote_identifier
from nightscore.model.columns import find_columns
from nightscore.tables.files import DataFile
from nightscore.tables.plans.base import UnsupportedPlanError, get_class_name
from nightscore.tables.plans.file_scan import open_file_scan
from nightscore.tables.plans.iceberg_scan import open_iceberg_scan
from nightscore.tables.source import FileSplit, Reader, Source
from nightscore.tables.splits import to_arrow_field

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_LOGICAL_OPERATORS = ("Project", "Filter", "SubqueryAlias", "View")
_LOGICAL_RELATIONS = ("LogicalRelation", "HiveTableRelation", "DataSourceV2Relation")
_PHYSICAL_OPERATORS = ("ProjectExec", "FilterExec")
_SCAN_READERS = {"FileSourceScanExec": open_file_scan, "BatchScanExec": open_iceberg_scan}
_DELTA_DELETED_COLUMN = "__delta_internal_is_row_deleted"

type _Node = dict[str, Any]  # an operator or an expression, as Spark's `toJSON` describes it


def open_planned_files(
    executor: Executor, frame: DataFrame, columns: Sequence[str], name: str
) -> Source:
    """Return `columns` of `frame` as a table of files, called `name`, that `executor` can read.

    Raises `SparkRequiredError`, with the reason, unless the rows are provably the same.
    """
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException

    if is_remote(frame.sparkSession):
        raise UnsupportedPlanError("Spark Connect does not expose the plan")
    if frame.isStreaming:
        raise UnsupportedPlanError("the DataFrame is a stream")
    try:
        source = _open_scan(frame, columns, name)
    except (Py4JError, PySparkException, LookupError) as error:  # plans are not a public API
        reason = f"its plan cannot be inspected ({summarize_error(error)})"
        raise UnsupportedPlanError(reason) from error
    if not source.listing.files:
        raise UnsupportedPlanError("it has no files")
    # Spark may have credentials, mounts or decryption keys that Arrow does not.
    probe = partial(_find_read_problem, source.reader, columns)
    problem = probe(source.listing.largest)
    if not problem and source.listing.filesystem.type_name != "local":
        [problem] = executor.run_tasks(probe, [source.listing.largest])
    if problem:
        raise UnsupportedPlanError(f"Arrow cannot read its files ({problem})")
    return source


def _open_scan(frame: DataFrame, columns: Sequence[str], name: str) -> Source:
    # The logical plan rules out joins and the like before Spark spends time on optimizing them.
    _find_leaf(frame._jdf.queryExecution().analyzed(), _LOGICAL_OPERATORS, _LOGICAL_RELATIONS)
    all_fields = frame.schema.fields
    fields = [all_fields[index] for index in find_columns(columns, frame.columns)]
    schema = pa.schema(map(to_arrow_field, columns, fields, strict=True))
    for field in schema:
        if (
            field.type.num_fields
            or pa.types.is_null(field.type)
            or pa.types.is_duration(field.type)
        ):
            raise UnsupportedPlanError(f"{field.name!r} has the type {field.type}")
    selection = frame.selectExpr(*(quote_identifier(field.name) for field in fields))
    plan = selection._jdf.queryExecution().sparkPlan()
    scan = _find_leaf(plan, _PHYSICAL_OPERATORS, tuple(_SCAN_READERS))
    scan_names = dict(zip(columns, _trace_columns(plan), strict=True))
    return _SCAN_READERS[get_class_name(scan)](frame.sparkSession, name, scan, schema, scan_names)


def _find_leaf(plan: Any, operator_names: Sequence[str], leaf_names: Sequence[str]) -> Any:
    while (class_name := get_class_name(plan)) in operator_names:
        plan = plan.child()
    if class_name not in leaf_names:
        raise UnsupportedPlanError(f"its plan has the operator {class_name}")
    return plan


def _trace_columns(plan: Any) -> list[str]:
    """Return the scan's name for each output column of `plan`, which must not change its rows."""
    *operators, scan = json.loads(plan.toJSON())
    for expression in (*scan.get("partitionFilters", ()), *scan.get("runtimeFilters", ())):
        if any("Subquery" in node["class"] for node in expression):
            raise UnsupportedPlanError("a subquery selects its partitions")
    # The columns that are still unchanged, as the scan's name by expression ID.
    names_by_id = {_get_id(attribute): attribute["name"] for [attribute] in scan["output"]}
    output: list[str | None] = list(names_by_id.values())
    for operator in reversed(operators):
        if "condition" in operator:
            if not _is_deletion_vector_filter(operator["condition"]):
                raise UnsupportedPlanError("its filter selects rows, not whole partitions")
            continue
        expressions = operator["projectList"]
        output = [names_by_id.get(_get_source_id(nodes)) for nodes in expressions]
        names_by_id = {
            _get_id(nodes[0]): name for nodes, name in zip(expressions, output, strict=True) if name
        }
    if None in output:
        raise UnsupportedPlanError("an expression computes one of its columns")
    return [name for name in output if name]


def _get_id(node: _Node) -> int:
    return node["exprId"]["id"]


def _get_source_id(expression: list[_Node]) -> int:
    """Return the ID of the column that `expression` passes on or renames, or -1 if it computes."""
    classes = [node["class"].rpartition(".")[2] for node in expression]
    is_unchanged = classes in (["AttributeReference"], ["Alias", "AttributeReference"])
    return _get_id(expression[-1]) if is_unchanged else -1


def _is_deletion_vector_filter(condition: list[_Node]) -> bool:
    """Return whether `condition` is the one with which Delta drops deleted rows."""
    terms = [
        node.get("name") or node.get("value") or node["class"].rpartition(".")[2]
        for node in condition
    ]
    is_live = ["EqualTo", _DELTA_DELETED_COLUMN, "0"]
    return terms in (is_live, ["And", "IsNotNull", _DELTA_DELETED_COLUMN, *is_live])


def _find_read_problem(reader: Reader, columns: Sequence[str], file: DataFile) -> str | None:
    try:
        if reader.filesystem.get_file_info(file.path).size != file.size:
            return "a file is missing or has a different size"
        next(reader.iter_batches(FileSplit(file.path, file.size), columns, 1), None)
    except (DataError, OSError) as error:
        return summarize_error(error)
    return None
