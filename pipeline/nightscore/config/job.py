"""Settings of a scoring job, and of Spark."""

from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, Tag, model_validator

from nightscore.config.delivery import DeliverySettings
from nightscore.config.formats import ReadSettings
from nightscore.config.inputs import PATH_OR_TABLE, Input, TableName
from nightscore.config.limits import MAX_REASON_COUNT
from nightscore.config.monitoring import CheckSettings
from nightscore.config.parsing import Names, Settings, Template, check_name
from nightscore.errors import suggest_name


def _check_no_date(output: str) -> str:
    if "{date" in output:
        raise ValueError("each day is written to <output>/date=YYYY-MM-DD. Remove {date}.")
    return output


Output = Annotated[Template, AfterValidator(_check_no_date)]


class TableOutput(Settings):
    delta: Output | None = None
    table: TableName | None = None
    using: str = "iceberg"
    staging: Output = ".nightscore"

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.delta is None) == (self.table is None):
            raise ValueError("give a path, or delta with a path, or table with a name.")
        if self.delta and self.model_fields_set & {"using", "staging"}:
            raise ValueError("using and staging go with table. Remove them.")
        return self


class JobSettings(Settings):
    input: Input
    keys: Names = Field(min_length=1)
    models: Annotated[Names, AfterValidator(lambda names: [*map(check_name, names)])] = Field(
        min_length=1
    )
    output: Annotated[
        Annotated[Output, Tag("[path]")] | Annotated[TableOutput, Tag("[table]")], PATH_OR_TABLE
    ]
    passthrough: Names = []
    read: ReadSettings = ReadSettings()
    checks: CheckSettings = CheckSettings()
    shadow: Names = []
    percentiles: Names = []
    reasons: dict[str, Annotated[int, Field(ge=1, le=MAX_REASON_COUNT)]] = {}
    deliver: DeliverySettings | None = None

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        for setting in ("shadow", "percentiles", "reasons"):
            for name in getattr(self, setting):
                if name not in self.models:
                    raise ValueError(
                        f"{setting}: {name!r} is not in models. {suggest_name(name, self.models)}"
                    )
        return self

    @property
    def output_name(self) -> str:
        output = self.output
        return output if isinstance(output, str) else output.delta or f"table {output.table}"


def _format_boolean(raw_value: object) -> object:
    return str(raw_value).lower() if isinstance(raw_value, bool) else raw_value


SparkValue = Annotated[str, BeforeValidator(_format_boolean)]


class SparkSettings(Settings):
    master: str | None = None
    conf: dict[str, SparkValue] = {}
