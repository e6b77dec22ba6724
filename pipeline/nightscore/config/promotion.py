"""Model settings: when a version is trained, and when it becomes the champion."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nightscore.config.parsing import Settings

# The first metric of each task is its loss, and the gate's default.
GATE_METRICS = {
    "binary": ("log_loss", "auc"),
    "multiclass": ("log_loss", "accuracy"),
    "regression": ("rmse", "mae"),
}
Number = Annotated[float, Field(allow_inf_nan=False)]


class GateSettings(Settings):
    """Margins and limits are in the metric's own units."""

    metric: Literal["log_loss", "auc", "accuracy", "rmse", "mae"] | None = None
    margin: Number = 0.0
    confidence: float = Field(0.95, ge=0.5, le=0.995)
    floor: Number | None = None
    min_rows: int = Field(30, ge=1)
    segments: dict[str, Annotated[Number, Field(ge=0)]] = {}


class PromotionSettings(Settings):
    retrain: Literal["daily", "weekly", "never"] = "daily"
    approval: Literal["automatic", "manual"] = "automatic"
    gate: GateSettings = GateSettings()

    @model_validator(mode="after")
    def _check_metric(self) -> Self:
        task = getattr(self, "task", "binary")
        if self.gate.metric not in (None, *GATE_METRICS[task]):
            raise ValueError(
                f"gate.metric: {self.gate.metric} does not measure task: {task}. "
                f"Use {' or '.join(GATE_METRICS[task])}."
            )
        return self
