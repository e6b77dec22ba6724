"""Model settings: the Spark models that the daily run exports."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from nightscore.config.parsing import Names, Settings, validate_settings

Target = Literal["spark-ml", "xgboost-spark", "xgboost4j"]
Generation = Literal["3", "2.1", "1.7"]


class Export(Settings):
    """A Spark loader to export for, verified with `jars`, the PySpark of `python`, and `java`."""

    target: Target
    generation: Annotated[Generation, BeforeValidator(lambda raw: str(raw).removesuffix(".x"))] = (
        "3"
    )
    jars: Names = []
    python: str | None = None
    java: str | None = None
    prefix: str = ""

    @model_validator(mode="after")
    def _check_target_options(self) -> Self:
        jvm_options = sorted(self.model_fields_set & {"generation", "jars"})
        if jvm_options and self.target != "xgboost4j":
            raise ValueError(f"{jvm_options[0]} is for the target xgboost4j only. Remove it.")
        if self.prefix and not (self.prefix.isascii() and self.prefix.isidentifier()):
            raise ValueError(f"the prefix {self.prefix!r} is not valid. Use letters, digits and _.")
        return self

    @property
    def name(self) -> str:
        return f"xgboost4j-{self.generation}" if self.target == "xgboost4j" else self.target


class ExportSettings(Settings):
    exports: list[Export] | None = None  # None: the one target that needs no jar

    @field_validator("exports", mode="before")
    @classmethod
    def _expand_names(cls, raw_value: Any) -> Any:
        if raw_value is None:
            return None
        items = raw_value if isinstance(raw_value, list) else [raw_value]
        return [{"target": item} if isinstance(item, str) else item for item in items]

    @field_validator("exports")
    @classmethod
    def _check_can_be_verified(cls, exports: list[Export] | None) -> list[Export] | None:
        names = [export.name for export in exports or ()]
        for export in exports or ():
            if names.count(export.name) > 1:
                raise ValueError(f"{export.name} is listed twice. Remove one.")
            if export.target == "xgboost4j" and not export.jars:
                raise ValueError(
                    "xgboost4j is verified with its jars. Write {target: xgboost4j, jars: [PATH]}."
                )
        return exports


def build_export(target: str, **options: Any) -> Export:
    """Return the export to `target` with those of the command's `options` that are set."""
    document = {key: value for key, value in options.items() if value}
    return validate_settings(Export, {"target": target, **document}, "convert")
