"""Derives the dtype in which scikit-learn computes from the dtypes of a table's columns.

A scaler converts all its columns to one matrix, and computes in that matrix's float type. Its
result for a float32 column therefore depends on the other columns, and no fitted attribute
reliably records which type training used.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

type Conversion = Literal[
    "column",  # the dtype of the column `name`
    "constant",  # the dtype called `name`
    "common",  # NumPy's promotion of `parts`
    "frame",  # pandas' promotion of `parts`, which has no numeric type for a Boolean and a number
    "float",  # as "common", but float64 in place of an integer or Boolean type
]

FLOAT64 = np.dtype(np.float64)


class DtypeRule(NamedTuple):
    """An expression for a dtype. All the features of one scaler share one instance."""

    conversion: Conversion
    name: str = ""
    parts: frozenset[DtypeRule] = frozenset()  # a frozenset caches its hash

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> DtypeRule:
        """Return the rule that always gives `dtype`, or float64 if that is not numeric."""
        return cls("constant", dtype.name if dtype.kind in "fiub" else FLOAT64.name)

    @classmethod
    def from_parts(cls, conversion: Conversion, parts: Iterable[DtypeRule]) -> DtypeRule:
        """Return the rule that applies `conversion` to `parts`."""
        return cls(conversion, parts=frozenset(parts))

    @classmethod
    def from_document(cls, document: list[Any]) -> DtypeRule:
        """Parse `document`, the result of `to_document`. Raises ValueError if it is invalid."""
        conversion, *operands = document
        if conversion not in get_args(Conversion.__value__) or not operands:
            raise ValueError(f"{conversion!r} with {len(operands)} operands is not a dtype rule")
        if conversion == "constant":
            return cls.from_dtype(np.dtype(operands[0]))
        if conversion == "column":
            return cls(conversion, operands[0])
        return cls.from_parts(conversion, map(cls.from_document, operands))

    def to_document(self) -> list[Any]:
        """Return the conversion, followed by `name` or by the documents of `parts`."""
        if not self.parts:
            return [self.conversion, self.name]
        return [self.conversion, *sorted((part.to_document() for part in self.parts), key=str)]


class DtypeResolver:
    """Evaluates each rule once for `column_dtypes`. Any other column has `default_dtype`."""

    def __init__(
        self, column_dtypes: Mapping[str, np.dtype] | None = None, default_dtype: type = np.float64
    ) -> None:
        self._column_dtypes = column_dtypes or {}
        self._default_dtype: np.dtype = np.dtype(default_dtype)
        self._results: dict[DtypeRule, np.dtype] = {}

    def resolve_rule(self, rule: DtypeRule) -> np.dtype:
        """Return the dtype that `rule` gives."""
        if rule not in self._results:
            self._results[rule] = self._compute_dtype(rule)
        return self._results[rule]

    def _compute_dtype(self, rule: DtypeRule) -> np.dtype:
        if rule.conversion == "column":
            return self._column_dtypes.get(rule.name, self._default_dtype)
        if rule.conversion == "constant":
            return np.dtype(rule.name)
        dtypes = set(map(self.resolve_rule, rule.parts))
        common_dtype = np.result_type(*dtypes)
        if rule.conversion == "frame" and np.dtype(bool) in dtypes and len(dtypes) > 1:
            return FLOAT64
        return FLOAT64 if rule.conversion == "float" and common_dtype.kind != "f" else common_dtype
