"""One file under models/."""

from nightscore.config.exports import ExportSettings
from nightscore.config.monitoring import MonitoringSettings
from nightscore.config.promotion import PromotionSettings
from nightscore.config.training import TrainingSettings


class ModelSettings(ExportSettings, MonitoringSettings, PromotionSettings, TrainingSettings):
    pass
