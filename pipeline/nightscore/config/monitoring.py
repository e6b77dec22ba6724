"""A job's checks before publishing, and a model's alerts."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from nightscore.config.parsing import Days, Names, Settings

Level = Annotated[
    Literal["block", "warn", "off"],
    BeforeValidator(lambda raw_value: "off" if raw_value is False else raw_value),
]


class CheckSettings(Settings):
    empty_feature: Level = "block"
    constant_feature: Level = "block"
    feature_shift: Level = "block"
    row_count: Level = "block"
    null_keys: Level = "block"
    duplicate_rate: Level = "block"
    repeated_input: Level = "warn"
    duplicate_keys: Level = "off"  # the one check that costs a shuffle
    nan_scores: Level = "block"
    constant_scores: Level = "block"
    feature_drift: Level = "warn"
    score_drift: Level = "warn"
    min_row_ratio: float = Field(0.5, gt=0, le=1)
    max_psi: float = Field(0.25, ge=0, allow_inf_nan=False)
    ignore: Names = []

    @model_validator(mode="before")
    @classmethod
    def _inherit_levels(cls, values: Any) -> Any:
        """A level that is set for repeated keys or for drift also applies to their severe forms."""
        if not isinstance(values, dict):
            return values
        parents = {"duplicate_rate": "duplicate_keys", "feature_shift": "feature_drift"}
        inherited = {name: values[parent] for name, parent in parents.items() if parent in values}
        return values | inherited | values

    def allows_psi(self, psi: float | None) -> bool:
        """Return whether `max_psi` is set explicitly, to `psi` or more."""
        return "max_psi" in self.model_fields_set and psi is not None and psi <= self.max_psi


class AlertSettings(Settings):
    decay: float | None = Field(0.1, gt=0, allow_inf_nan=False)  # relative to the holdout metric
    label_coverage: float | None = Field(0.5, gt=0, le=1)  # the minimum fraction of scores
    stale: Days | None = Field(60, ge=1)


class MonitoringSettings(Settings):
    alerts: AlertSettings = AlertSettings()
