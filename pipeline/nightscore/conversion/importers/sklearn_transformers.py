"""Traces scikit-learn's transformers from each output column to its raw input column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nightscore.conversion.importers.components import Component, is_null
from nightscore.conversion.importers.saved_objects import SavedObject, get_dtype, inspect_object
from nightscore.errors import ModelError
from nightscore.model.dtype_rules import FLOAT64, Conversion, DtypeRule
from nightscore.model.features import Feature
from nightscore.model.preprocessing import Operation, Step

_ENCODER_PARAMS = "categories dtype handle_unknown min_frequency max_categories"
_EXACT_STRATEGIES = ("most_frequent", "constant")  # an imputer keeps its input's dtype for these

type _Operations = list[tuple[Operation, Any]]


@dataclass(frozen=True)
class Matrix:
    """The columns that pass between two steps of a pipeline."""

    components: list[Component]
    dtype: DtypeRule  # of all columns, if they pass as an array and not as a DataFrame
    is_sparse: bool = False

    @classmethod
    def from_frame(cls, components: list[Component], is_sparse: bool = False) -> Self:
        """Return the matrix of `components`, each of which keeps its own dtype."""
        dtype = DtypeRule.from_parts("frame", (component.dtype for component in components))
        return cls(components, dtype, is_sparse)

    @classmethod
    def from_array(cls, components: list[Component], dtype: DtypeRule, is_sparse: bool) -> Self:
        """Return the matrix of `components`, all of which have `dtype`."""
        return cls([replace(component, dtype=dtype) for component in components], dtype, is_sparse)

    def convert(self, conversion: Conversion) -> Self:
        """Return the array to which scikit-learn's input validation converts the columns."""
        dtype = DtypeRule.from_parts(conversion, (component.dtype for component in self.components))
        return self.from_array(self.components, dtype, self.is_sparse)


def trace_transformer(transformer: Any, matrix: Matrix) -> Matrix:
    """Return the output of the fitted `transformer` for the input `matrix`."""
    if transformer is None or transformer == "passthrough":
        return matrix
    saved = inspect_object(transformer)
    check_transformer(saved)
    trace, _ = _TRANSFORMERS[saved.class_name]
    if "n_features_in_" in saved.state and "feature_names_in_" not in saved.state:
        matrix = Matrix.from_array(matrix.components, matrix.dtype, matrix.is_sparse)
    return trace(saved, matrix)


def check_transformer(saved: SavedObject) -> None:
    """Raise ModelError unless the class and all the options of `saved` are supported."""
    if saved.library != "sklearn" or saved.class_name not in _TRANSFORMERS:
        raise ModelError(
            f"The transformer {saved.class_name} is not supported. Use only "
            f"{', '.join(_TRANSFORMERS)}, or compute its columns upstream."
        )
    _, supported_params = _TRANSFORMERS[saved.class_name]
    saved.check_params(supported_params)


def _trace_pipeline(pipeline: SavedObject, matrix: Matrix) -> Matrix:
    for _, transformer in pipeline["steps"]:
        matrix = trace_transformer(transformer, matrix)
    return matrix


def _trace_column_transformer(saved: SavedObject, matrix: Matrix) -> Matrix:
    is_sparse = bool(saved["sparse_output_"])
    outputs = []
    for name, transformer, _ in saved["transformers_"]:
        inputs = [
            matrix.components[index] for index in saved["_transformer_to_input_indices"][name]
        ]
        if transformer == "drop" or not inputs:
            continue
        output = trace_transformer(transformer, Matrix.from_frame(inputs, matrix.is_sparse))
        if (weight := (saved["transformer_weights"] or {}).get(name)) is not None:
            output = Matrix.from_frame([_apply_weight(item, weight) for item in output.components])
        outputs.append(output.convert("common") if is_sparse else output)
    components = [component for output in outputs for component in output.components]
    dtype = DtypeRule.from_parts("common", (output.dtype for output in outputs))
    return Matrix(components, dtype, is_sparse)


def _apply_weight(component: Component, weight: float) -> Component:
    """A NumPy scalar `weight` can widen the dtype of `component`, and a Python number cannot."""
    weight_dtypes = [DtypeRule.from_dtype(weight.dtype)] if isinstance(weight, np.generic) else []
    dtype = DtypeRule.from_parts("float", [component.dtype, *weight_dtypes])
    step = Step("multiply", float(weight), dtype, rounds_operand=True)
    return replace(component.add_steps(step), dtype=dtype)


def _trace_function_transformer(saved: SavedObject, matrix: Matrix) -> Matrix:
    if saved["func"] is not None:  # ColumnTransformer uses one without a function to pass through
        raise ModelError(
            "The pipeline has a FunctionTransformer, whose function cannot be imported. Compute "
            "its columns upstream."
        )
    return matrix


def _trace_imputer(imputer: SavedObject, matrix: Matrix) -> Matrix:
    missing_values = imputer["missing_values"]
    if not is_null(missing_values) and inspect_object(missing_values).class_name != "NAType":
        raise ModelError(
            f"The SimpleImputer has missing_values={missing_values!r}, but only NaN, None and "
            "pandas.NA are supported. Replace that value with null upstream, and fit again."
        )
    fill_dtype = np.dtype(imputer.get("_fill_dtype", imputer["_fit_dtype"]))
    statistics = list(imputer["statistics_"])
    components = []
    for component, value in zip(matrix.components, statistics, strict=True):
        if isinstance(value, str):
            components.append(replace(component, imputed_text=str(value)))
        elif not is_null(value):  # a column with no value in training is dropped
            operand = float(np.array(value).astype(fill_dtype))
            components.append(component.add_steps(Step("impute", operand)))
    if imputer["add_indicator"]:
        for index in inspect_object(imputer["indicator_"])["features_"]:
            component = matrix.components[index]
            if isinstance(statistics[index], str):
                feature = Feature(component.feature.name, (str(statistics[index]),))
                components.append(Component(feature, np.array([0.0, 0, 1])))
            else:
                components.append(component.add_steps(Step("is_missing")))
    dtype = matrix.convert("common" if imputer["strategy"] in _EXACT_STRATEGIES else "float").dtype
    if np.dtype(imputer["_fit_dtype"]).kind == "O":
        dtype = DtypeRule.from_dtype(FLOAT64)
    return Matrix.from_array(components, dtype, matrix.is_sparse)


def _scale(matrix: Matrix, operations: _Operations, *, rounds_operands: bool = False) -> Matrix:
    """Apply `operations`, each with one operand for every column. A None operand is skipped."""
    matrix = matrix.convert("float")
    components = matrix.components
    for operation, operands in operations:
        if operands is None:
            continue
        if operation == "divide" and matrix.is_sparse:  # scikit-learn multiplies sparse matrices
            operation = "multiply"
            operands = 1 / operands
        operands = np.broadcast_to(operands, len(components)).astype(float).tolist()
        components = [
            component.add_steps(Step(operation, operand, matrix.dtype, rounds_operands))
            for component, operand in zip(components, operands, strict=True)
        ]
    return replace(matrix, components=components)


def _trace_standard_scaler(scaler: SavedObject, matrix: Matrix) -> Matrix:
    shifts = -scaler["mean_"] if scaler["with_mean"] else None
    operations: _Operations = [("add", shifts), ("divide", scaler["scale_"])]
    # From 1.8 on, this scaler alone converts its attributes to the dtype of a dense input.
    version = [int(part) for part in scaler["_sklearn_version"].split(".")[:2]]
    return _scale(matrix, operations, rounds_operands=version >= [1, 8] and not matrix.is_sparse)


def _trace_robust_scaler(scaler: SavedObject, matrix: Matrix) -> Matrix:
    shifts = -scaler["center_"] if scaler["with_centering"] else None
    return _scale(matrix, [("add", shifts), ("divide", scaler["scale_"])])


def _trace_min_max_scaler(scaler: SavedObject, matrix: Matrix) -> Matrix:
    low, high = scaler["feature_range"] if scaler["clip"] else (None, None)
    operations: _Operations = [("multiply", scaler["scale_"]), ("add", scaler["min_"])]
    return _scale(matrix, [*operations, ("maximum", low), ("minimum", high)])


def _trace_max_abs_scaler(scaler: SavedObject, matrix: Matrix) -> Matrix:
    low, high = (-1, 1) if scaler.get("clip") else (None, None)
    return _scale(matrix, [("divide", scaler["scale_"]), ("maximum", low), ("minimum", high)])


def _find_codes(encoder: SavedObject, matrix: Matrix) -> list[tuple[Component, np.ndarray]]:
    """Return each column's category indices, and the same after infrequent ones are merged."""
    results = []
    for index, component in enumerate(matrix.components):
        component = component.find_categories(list(encoder["categories_"][index]))
        codes = np.array(component.level_values)
        if encoder["_infrequent_enabled"]:
            mapping = encoder["_default_to_infrequent_mappings"][index]
            if mapping is not None:
                is_unknown = np.isnan(codes)
                is_mapped = codes < len(mapping)  # an ordinal encoder's NaN category is not
                codes[is_mapped] = mapping[codes[is_mapped].astype(int)]
                if encoder["handle_unknown"] in ("infrequent_if_exist", "warn"):
                    codes[is_unknown] = mapping.max()
        results.append((component, codes))
    return results


def _trace_one_hot_encoder(encoder: SavedObject, matrix: Matrix) -> Matrix:
    dropped_codes = encoder["_drop_idx_after_grouping"]
    components = []
    for index, (component, codes) in enumerate(_find_codes(encoder, matrix)):
        dropped_code = None if dropped_codes is None else dropped_codes[index]
        code_count = encoder["_n_features_outs"][index] + (dropped_code is not None)
        components += [
            replace(component, level_values=(codes == code).astype(float))
            for code in range(code_count)
            if code != dropped_code
        ]
    dtype = DtypeRule.from_dtype(get_dtype(encoder["dtype"]))
    return Matrix.from_array(components, dtype, bool(encoder["sparse_output"]))


def _trace_ordinal_encoder(encoder: SavedObject, matrix: Matrix) -> Matrix:
    dtype = get_dtype(encoder["dtype"])
    components = []
    for index, (component, codes) in enumerate(_find_codes(encoder, matrix)):
        categories = encoder["categories_"][index]
        is_unknown = np.isnan(codes)
        if categories[-1] is not None and is_null(categories[-1]):  # None is an ordinary category
            codes[component.level_values == len(categories) - 1] = encoder["encoded_missing_value"]
        if encoder["handle_unknown"] == "use_encoded_value":
            codes[is_unknown] = encoder["unknown_value"]
        has_code = ~np.isnan(codes)
        codes[has_code] = _convert_codes(codes[has_code], dtype)
        components.append(replace(component, level_values=codes))
    return Matrix.from_array(components, DtypeRule.from_dtype(dtype), is_sparse=False)


def _convert_codes(codes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """An integer `dtype` that is too narrow wraps around, as in scikit-learn."""
    return (codes.astype(np.int64) if dtype.kind in "iu" else codes).astype(dtype)


def trace_category_preprocessor(
    estimator: SavedObject, components: Sequence[Component]
) -> list[Component]:
    """Return `components` after the encoder that a tree `estimator` applies to its categories."""
    components = list(components)
    if estimator.get("_preprocessor") is None:
        return components
    indices = np.flatnonzero(estimator["is_categorical_"])
    _, encoder, _ = inspect_object(estimator["_preprocessor"])["transformers_"][0]
    encoded = trace_transformer(
        encoder, Matrix.from_frame([components[index] for index in indices])
    )
    for index, component in zip(indices, encoded.components, strict=True):
        components[index] = component
    return components


# By class name: the tracing function, and the constructor parameters that it accounts for.
_TRANSFORMERS: dict[str, tuple[Callable[[SavedObject, Matrix], Matrix], str]] = {
    "Pipeline": (_trace_pipeline, "steps transform_input memory verbose"),
    "ColumnTransformer": (
        _trace_column_transformer,
        "transformers remainder sparse_threshold n_jobs transformer_weights verbose "
        "verbose_feature_names_out force_int_remainder_cols",
    ),
    "OneHotEncoder": (
        _trace_one_hot_encoder,
        f"{_ENCODER_PARAMS} drop sparse_output feature_name_combiner",
    ),
    "OrdinalEncoder": (
        _trace_ordinal_encoder,
        f"{_ENCODER_PARAMS} unknown_value encoded_missing_value",
    ),
    "SimpleImputer": (
        _trace_imputer,
        "missing_values strategy fill_value copy add_indicator keep_empty_features",
    ),
    "StandardScaler": (_trace_standard_scaler, "copy with_mean with_std"),
    "MinMaxScaler": (_trace_min_max_scaler, "copy feature_range clip"),
    "MaxAbsScaler": (_trace_max_abs_scaler, "copy clip"),
    "RobustScaler": (
        _trace_robust_scaler,
        "copy with_centering with_scaling quantile_range unit_variance",
    ),
    "FunctionTransformer": (
        _trace_function_transformer,
        "func inverse_func validate accept_sparse check_inverse feature_names_out kw_args "
        "inv_kw_args",
    ),
}
