"""Job settings: where a published day is copied to."""

from typing import Annotated

from pydantic import AfterValidator, Field

from nightscore.config.parsing import Settings


def _check_variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):  # never quoted, since it may be the URI
        raise ValueError("give the name of an environment variable that holds the URI.")
    return name


class PostgresSettings(Settings):
    uri_env: Annotated[str, AfterValidator(_check_variable_name)]
    table: str = Field(pattern=r"^[^.]+(\.[^.]+)?$")  # with an optional schema


class DeliverySettings(Settings):
    postgres: PostgresSettings
