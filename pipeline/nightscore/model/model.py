"""The model object that the gate, scoring tasks, the MLflow pyfunc and the library all use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from nightscore.errors import ModelError
from nightscore.model.explainer import Explainer
from nightscore.model.features import Feature, format_unknown_levels_error
from nightscore.model.inputs import read_columns
from nightscore.model.population import Population, mask_rows
from nightscore.model.predictor import Predictor
from nightscore.model.scorer import Scorer
from nightscore.model.unseen_levels import UnseenLevelCounter

Label = str | int | bool


@dataclass(frozen=True, eq=False)
class Model:
    """Named features, a predictor that takes them in that order, and the meaning of its outputs.

    `classes` is (negative, positive) for a binary model, one label for each output of a
    multiclass model, and empty for regression. With a `threshold`, scoring adds a binary model's
    predicted label: the positive class where the probability is at least `threshold`.

    `offset` names a numeric column that is added to the margin. The column is one of `features`:
    the last, unless the predictor takes it too. A row with a missing offset scores NaN.

    With a `population`, the rows outside it score NaN. Its columns need not be features.
    """

    features: tuple[Feature, ...]
    predictor: Predictor
    classes: tuple[Label, ...] = ()
    threshold: float | None = None
    offset: str | None = None
    population: Population | None = None

    def __post_init__(self) -> None:
        predictor = self.predictor
        features = self.features[: predictor.n_features]
        if len(features) < predictor.n_features or self.features != _add_offset(
            features, self.offset
        ):
            raise ModelError(
                f"The predictor expects {predictor.n_features} features, "
                f"but `features` has {len(self.features)}."
            )
        if predictor.n_outputs > 1 and len(self.classes) != predictor.n_outputs:
            raise ModelError(
                f"The predictor has {predictor.n_outputs} classes, "
                f"but `classes` has {len(self.classes)} labels."
            )
        if self.threshold is not None and (self.task != "binary" or not 0 < self.threshold < 1):
            raise ModelError(
                f"`threshold` is {self.threshold} on a {self.task} model. "
                "A threshold needs a binary model, and must be between 0 and 1."
            )
        if self.offset is not None and predictor.n_outputs > 1:
            raise ModelError(
                f"`offset` is {self.offset!r}, but one column cannot shift the margins of "
                f"{predictor.n_outputs} classes. Use a binary or regression model."
            )
        predictor.check_features(features)

    @property
    def task(self) -> Literal["binary", "multiclass", "regression"]:
        if not self.classes:
            return "regression"
        return "binary" if self.predictor.n_outputs == 1 else "multiclass"

    @property
    def n_classes(self) -> int | None:
        """The class count of a multiclass model, and None for any other."""
        return len(self.classes) if self.task == "multiclass" else None

    @property
    def feature_names(self) -> list[str]:
        """The distinct input columns. Several features may encode one column differently."""
        return list(dict.fromkeys(feature.name for feature in self.features))

    @property
    def input_names(self) -> list[str]:
        """`feature_names`, followed by the other columns that `population` reads."""
        names = self.feature_names
        folded_names = {name.casefold() for name in names}
        columns = self.population.columns if self.population else ()
        return [*names, *(name for name in columns if name.casefold() not in folded_names)]

    def with_offset(self, name: str | None) -> Self:
        """Return a copy that adds the column `name` to its margin, or for None adds no column."""
        features = self.features[: self.predictor.n_features]
        return replace(self, features=_add_offset(features, name), offset=name)

    def check_levels_known(self) -> None:
        """Raise ModelError if the model can only score the codes of pandas categories."""
        if names := [feature.name for feature in self.features if feature.has_unknown_levels]:
            raise ModelError(format_unknown_levels_error(names))

    def predict(self, table: Any, *, threads: int | None = None) -> np.ndarray:
        """Return float64 scores for `table`: a pandas DataFrame, an Arrow table or a NumPy matrix.

        The result is the positive class's probability or the predicted value, with shape (rows,).
        For a multiclass model it is the probabilities of `classes`, with shape (rows, classes).

        Columns are matched by name. A matrix has no names, so its columns must be in the order of
        `input_names`, and a tree model takes no category from a numeric matrix. `threads`
        defaults to OMP_NUM_THREADS, which Spark sets to a task's core count, or else to all cores.

        Warns if most values of a categorical column are not among its levels.
        """
        return self._apply_to_members(
            table, partial(self._score_rows, threads=threads, margins=False)
        )

    def margins(self, table: Any, *, threads: int | None = None) -> np.ndarray:
        """Return the scores of `table` before the link function. `threads` is as in `predict`.

        The margins of an XGBoost tree model equal XGBoost's float32 margins bit for bit, and
        those of a LightGBM model equal its raw scores.
        """
        return self._apply_to_members(
            table, partial(self._score_rows, threads=threads, margins=True)
        )

    def explain(self, table: Any, *, threads: int | None = None) -> np.ndarray:
        """Return what each of `feature_names` adds to each row's margin, followed by the bias.

        The shape is (rows, columns + 1), or (rows, classes, columns + 1) for a multiclass model.
        Trees give exact SHAP values. A linear model's terms are relative to a row in which every
        value is missing. `table` and `threads` are as in `predict`.
        """
        return self._apply_to_members(
            table, lambda rows: self.explainer.explain(self._scorer.read_input(rows), threads)
        )

    def get_used_features(self) -> np.ndarray:
        """Return a Boolean mask of the `features` that can change a score."""
        feature_count = self.predictor.n_features
        is_used = np.ones(len(self.features), bool)
        is_used[:feature_count] = self.predictor.get_used_features(self.features[:feature_count])
        return is_used | [feature.name == self.offset for feature in self.features]

    @cached_property
    def explainer(self) -> Explainer:
        return Explainer(self)

    def _apply_to_members(self, table: Any, compute: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Return `compute(table)`, with NaN for the rows outside the population."""
        if self.population is None:
            return compute(table)
        names = self.input_names
        columns = table
        if not hasattr(table, "iloc"):  # a matrix has no names, and a stream can be read only once
            columns = pa.Table.from_arrays(read_columns(table, names).arrays, names)
        is_matrix = isinstance(table, np.ndarray)
        features = table[:, : len(self.feature_names)] if is_matrix else columns
        return mask_rows(compute(features), self.population.compute_mask(columns))

    def _score_rows(self, table: Any, threads: int | None, *, margins: bool) -> np.ndarray:
        if not self._has_levels:
            return self._scorer.predict(table, threads=threads, margins=margins)[0]
        counter = UnseenLevelCounter(self._scorer.features, [self.population])
        [scores] = self._scorer.predict(
            table, threads=threads, margins=margins, on_feature=counter.update
        )
        counter.warn(stacklevel=4)
        return scores

    @cached_property
    def _has_levels(self) -> bool:
        return any(feature.levels for feature in self.features)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer([self])

    def __repr__(self) -> str:
        name = self.predictor.display_name
        return f"<Model: {self.task} {name} on {len(self.features)} features>"


def _add_offset(features: tuple[Feature, ...], offset: str | None) -> tuple[Feature, ...]:
    if offset is None or Feature(offset) in features:
        return features
    return (*features, Feature(offset))
