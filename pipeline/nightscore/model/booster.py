"""The predictor for XGBoost models, which keeps XGBoost's own JSON document."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from nightscore.errors import ModelError
from nightscore.model.features import Feature, check_no_vectors, clip_to_finite
from nightscore.model.forest import Forest
from nightscore.model.kernels.columns import log_float32
from nightscore.model.predictor import EvaluatorKey, Link
from nightscore.model.xgboost_document import normalize_learner
from nightscore.model.xgboost_forest import has_kernel_support, read_forest

MAX_FEATURES = 1_000_000
MAX_CLASSES = 10_000
_MIN_BASE_PROBABILITY = np.float32(1e-6)  # XGBoost clips base_score to this distance from 0 and 1

_OBJECTIVES: dict[Link, str] = {
    "sigmoid": "binary:logistic binary:logitraw reg:logistic",
    "softmax": "multi:softprob multi:softmax",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "step": "binary:hinge",
    "identity": "reg:squarederror reg:linear reg:squaredlogerror reg:absoluteerror "
    "reg:pseudohubererror reg:quantileerror reg:expectileerror "
    "rank:pairwise rank:ndcg rank:map",
}
LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}


@dataclass(frozen=True, eq=False)
class XGBoostPredictor:
    """An XGBoost model with no dropout weights and no trees after `best_iteration`.

    Implements `Predictor`. Create one with `from_document`. Features are identified by position,
    and categories are numeric codes.
    """

    storage_key: ClassVar[str] = "xgboost"
    link_scale: ClassVar[float] = 1.0
    display_name: ClassVar[str] = "XGBoost"

    document: dict[str, Any]

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        """Validate `document`, a parsed XGBoost JSON model, and normalize it in place."""
        try:
            normalize_learner(document["learner"])
            predictor = cls(document)
            predictor._validate()
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelError(
                f"The XGBoost model is damaged ({type(error).__name__}: {error}). "
                "Save it again with Booster.save_model."
            ) from error
        return predictor

    def to_document(self) -> dict[str, Any]:
        return self.document

    @property
    def objective(self) -> str:
        return self.document["learner"]["objective"]["name"]

    @property
    def link(self) -> Link:
        return LINKS[self.objective]

    @property
    def n_features(self) -> int:
        return int(self._parameters["num_feature"])

    @property
    def n_outputs(self) -> int:
        return max(1, int(self._parameters["num_class"]))

    @property
    def is_linear(self) -> bool:
        return self.document["learner"]["gradient_booster"]["name"] == "gblinear"

    @property
    def format_version(self) -> int:
        return 2 if self.objective == "binary:logitraw" else 1  # version 1 applied no sigmoid

    @property
    def evaluator_key(self) -> EvaluatorKey:
        return "xgboost" if self.forest is None else "forest"

    @cached_property
    def base_margin(self) -> np.ndarray:
        """The initial value of each output's float32 sum."""
        texts = self._parameters["base_score"].strip("[]").split(",")
        scores = np.broadcast_to(np.array(texts, np.float64).astype(np.float32), self.n_outputs)
        if self._base_score_link == "sigmoid":
            one = np.float32(1)
            scores = np.clip(scores, _MIN_BASE_PROBABILITY, one - _MIN_BASE_PROBABILITY)
            return np.array([-log_float32(one / score - one) for score in scores], np.float32)
        if self._base_score_link == "exp":
            return np.array([log_float32(score) for score in scores], np.float32)
        return scores.copy()

    @cached_property
    def forest(self) -> Forest | None:
        """The trees for the kernels, or None for a model that only XGBoost itself can score."""
        if self.is_linear:
            return None
        forest = self.read_all_trees()
        return forest if has_kernel_support(self._model) else None

    def read_all_trees(self) -> Forest:
        """Return the splits of any tree model, including one that the kernels cannot score."""
        return read_forest(self._model, self.n_features, self.base_margin)

    def to_xgboost(self) -> Any:
        """Return a new `xgboost.Booster` for the model."""
        import xgboost

        return xgboost.Booster(model_file=bytearray(json.dumps(self.document), "utf-8"))

    def check_features(self, features: Sequence[Feature]) -> None:
        check_no_vectors(features)

    def shift_intercept(self, offset: float) -> Self:
        return self.with_base_margin(float(self.base_margin[0]) + offset)

    def with_base_margin(self, margin: float) -> Self:
        """Return a copy in which the sum of every output starts at `margin`."""
        base_score = margin
        if self._base_score_link == "sigmoid":
            base_score = 1 / (1 + math.exp(-margin))
        elif self._base_score_link == "exp":
            base_score = math.exp(margin)
        parameters = self._parameters | {"base_score": f"[{np.float32(base_score):.8E}]"}
        learner = self.document["learner"] | {"learner_model_param": parameters}
        return self.from_document(self.document | {"learner": learner})

    def get_used_features(self, features: Sequence[Feature]) -> np.ndarray:
        if self.forest is None:
            return np.ones(self.n_features, bool)
        return self.forest.count_feature_splits(self.n_features) > 0

    def get_requirements(self) -> list[str]:
        if self.forest is not None:
            return []
        import xgboost  # importlib.metadata cannot be used: the distribution has two names

        return [f"xgboost=={xgboost.__version__}"]

    @property
    def _base_score_link(self) -> Link:
        return "identity" if self.objective == "binary:logitraw" else self.link

    @property
    def _model(self) -> dict[str, Any]:
        return self.document["learner"]["gradient_booster"]["model"]

    @property
    def _parameters(self) -> dict[str, str]:
        return self.document["learner"]["learner_model_param"]

    def _validate(self) -> None:
        if self.objective not in LINKS:
            raise ModelError(
                f"The objective {self.objective!r} is not supported. "
                f"Train with one of: {', '.join(LINKS)}."
            )
        has_several_outputs = self.n_outputs > 1 and self.link != "softmax"
        if int(self._parameters.get("num_target", 1)) > 1 or has_several_outputs:
            raise ModelError("The model predicts several targets. Train one model for each.")
        if self.n_outputs > MAX_CLASSES or not 0 < self.n_features <= MAX_FEATURES:
            raise ModelError(
                f"The model has {self.n_features:,} features and {self.n_outputs:,} outputs. "
                f"The limits are {MAX_FEATURES:,} and {MAX_CLASSES:,}."
            )
        # Reading `forest` validates the trees.
        if self.forest is None and self.is_linear:
            expected_count = (self.n_features + 1) * self.n_outputs
            if len(self._model["weights"]) != expected_count:
                raise ValueError(f"gblinear needs {expected_count} weights")


def to_dmatrix(values: np.ndarray) -> Any:
    """Convert encoded float32 `values`, (features, rows), to a DMatrix. Infinities are clipped."""
    import xgboost

    return xgboost.DMatrix(clip_to_finite(values).T, nthread=1)
