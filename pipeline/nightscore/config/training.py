"""Model settings: the training data and the algorithm."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from nightscore.config.formats import ReadSettings
from nightscore.config.inputs import Input, LabelSettings, to_table_input
from nightscore.config.parsing import Days, Names, Settings, Template, parse_days


@dataclass(frozen=True)
class Holdout:
    """The latest `days`, or else a `fraction`: of the days if there are several, else of rows."""

    days: int = 0
    fraction: float = 0.0


def _parse_holdout(raw_value: Any) -> Holdout:
    if isinstance(raw_value, Holdout):
        return raw_value
    if isinstance(raw_value, float):
        if not 0 <= raw_value < 1:
            raise ValueError(
                f"{raw_value} is not a fraction. Write 0.2, or days as 14d, or 0 for none."
            )
        return Holdout(fraction=raw_value)
    return Holdout(days=parse_days(raw_value))


class LogisticParams(Settings):
    """Spark ML's parameters, with its meanings and its defaults for the objective."""

    reg_param: float = Field(0.0, ge=0)
    elastic_net_param: float = Field(0.0, ge=0, le=1)
    standardization: bool = True
    fit_intercept: bool = True
    max_iter: int = Field(100, ge=1)
    tol: float = Field(1e-6, ge=0)
    solver: Literal["auto", "lbfgs", "newton", "gradient_descent"] = "auto"


class SampleSettings(Settings):
    """Applies to training rows only: negatives are downsampled first, then `max_rows` applies."""

    max_rows: int | None = Field(None, ge=2)
    negatives: float = Field(1.0, gt=0, le=1)

    @property
    def drops_rows(self) -> bool:
        return self.max_rows is not None or self.negatives < 1


_COMMON_XGBOOST_PARAMS = {
    *("alpha", "booster", "colsample_bytree", "early_stopping_rounds", "eta", "eval_metric"),
    *("gamma", "lambda", "learning_rate", "max_bin", "max_depth", "max_leaves", "min_child_weight"),
    *("monotone_constraints", "n_estimators", "num_boost_round", "objective", "reg_alpha"),
    *("reg_lambda", "scale_pos_weight", "subsample", "tree_method"),
}


class TrainingSettings(Settings):
    algorithm: Literal["xgboost", "logistic_regression"]
    data: Input
    label: str
    labels: LabelSettings | None = None
    where: str | None = None
    staging: Template = ".nightscore"
    task: Literal["binary", "multiclass", "regression"] = "binary"
    weight: str | None = None
    offset: str | None = None
    positive: Annotated[
        str | None, BeforeValidator(lambda raw: None if raw is None else str(raw))
    ] = None
    features: Names | None = Field(None, min_length=1)
    exclude: Names = []
    window: Days = Field(90, ge=1)
    label_delay: Days = Field(0, validate_default=True)
    holdout: Annotated[Holdout, BeforeValidator(_parse_holdout)] = Holdout(fraction=0.2)
    refit: bool = True
    engine: Literal["local", "spark", "mpi"] = "local"
    workers: int | None = Field(None, ge=1)
    aggregation_depth: int = Field(2, ge=1)
    params: dict[str, Any] = {}
    read: ReadSettings = ReadSettings()
    sample: SampleSettings = SampleSettings()
    categorical: Names = []
    missing: dict[str, Names] = {}
    max_levels: int = Field(1000, ge=1)
    threshold: float | None = Field(None, gt=0, lt=1)
    seed: int = Field(0, ge=0, lt=2**31)

    @property
    def target_columns(self) -> list[str]:
        """The label, and the weight if there is one."""
        return list(dict.fromkeys([self.label, *filter(None, [self.weight])]))

    @property
    def is_dated(self) -> bool:
        """Whether each day of `data` has its own rows."""
        return to_table_input(self.data).is_dated

    @property
    def offset_columns(self) -> list[str]:
        return [] if self.offset is None else [self.offset]

    @property
    def positive_weight(self) -> float:
        return self.params.get("scale_pos_weight", 1.0)

    @classmethod
    def suggest_key(cls, key: str) -> str:
        if key in _COMMON_XGBOOST_PARAMS or key in LogisticParams.model_fields:
            return f"Put the algorithm's parameters under params, as in `params: {{{key}: ...}}`."
        return super().suggest_key(key)

    @field_validator("label_delay")
    @classmethod
    def _apply_horizon(cls, label_delay: int, info: ValidationInfo) -> int:
        labels = info.data.get("labels")
        horizon = (labels and labels.horizon) or 0
        if 0 < label_delay < horizon:
            raise ValueError(
                f"{label_delay}d is shorter than labels.horizon ({horizon}d). Remove it, or make "
                "it longer to wait for late events."
            )
        return max(label_delay, horizon)

    @field_validator("params")
    @classmethod
    def _check_params(cls, params: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if info.data.get("algorithm") == "logistic_regression":
            LogisticParams.model_validate(params)
        weight = params.get("scale_pos_weight", 1)
        if not isinstance(weight, int | float) or not 0 < weight < float("inf"):
            raise ValueError(f"scale_pos_weight is {weight!r}. Give a number above 0.")
        return params

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.features and self.exclude:
            raise ValueError("both features and exclude are set. Keep one.")
        for key, is_set in {
            "positive": self.positive is not None,
            "threshold": self.threshold is not None,
            "sample.negatives": self.sample.negatives < 1,
            "params.scale_pos_weight": self.positive_weight != 1,
        }.items():
            if is_set and self.task != "binary":
                raise ValueError(f"{key} has no meaning for task: {self.task}. Remove it.")
        if self.offset is not None and self.task == "multiclass":
            raise ValueError("offset has no meaning for task: multiclass. Remove it.")
        if self.offset is not None and self.offset.casefold() == self.label.casefold():
            raise ValueError(f"offset and label are both {self.label!r}. Name another column.")
        if self.holdout.days >= self.window:
            raise ValueError(
                f"the holdout ({self.holdout.days}d) is the end of the window ({self.window}d), "
                "so it leaves no day to train on. Widen window."
            )
        if not self.is_dated:
            for key in {"window", "label_delay"} & self.model_fields_set:
                raise ValueError(
                    f"{key} needs dated data. Put {{date}} in data, name its date_column, or "
                    f"remove {key}."
                )
            if self.holdout.days:
                raise ValueError("data is undated, so holdout must be a fraction such as 0.2.")
        if self.algorithm == "logistic_regression" and self.task == "regression":
            raise ValueError("logistic_regression only classifies. Use algorithm: xgboost.")
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        labels = self.labels
        if labels and labels.events and not self.is_dated:
            raise ValueError(
                "labels.events needs dated data. Put {date} in data, or name its date_column."
            )
        if labels and labels.events and self.task != "binary":
            raise ValueError(f"labels.events gives 0 or 1, but task is {self.task}. Use binary.")
        if labels and labels.data and to_table_input(labels.data).is_dated != self.is_dated:
            raise ValueError(
                "only one of data and labels.data is dated, so rows cannot be joined by date. Put "
                "{date} in the other, or name its date_column."
            )
        return self

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "mpi" and self.algorithm == "xgboost":
            raise ValueError("engine: mpi trains only logistic_regression. Use engine: spark.")
        if self.engine != "spark" and self.workers:
            raise ValueError("workers needs engine: spark. Remove it.")
        uses_tree_reduce = self.engine == "spark" and self.algorithm != "xgboost"
        if self.aggregation_depth != 2 and not uses_tree_reduce:
            raise ValueError(
                "aggregation_depth needs engine: spark and logistic_regression. Remove it."
            )
        if self.engine != "local" and (self.sample.drops_rows or self.positive_weight != 1):
            raise ValueError(
                f"engine: {self.engine} trains on every row as it is, and so takes neither sample "
                "nor params.scale_pos_weight. Remove them, or use engine: local."
            )
        return self
