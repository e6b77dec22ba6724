"""Options for reading a text table, for what cannot be detected from its content."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from nightscore.config.parsing import Names, Settings


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}. Try cp1252, latin-1 or utf-16.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


Separator = Annotated[
    str,
    Field(pattern=r"^[\t -~]$"),
    BeforeValidator(lambda raw_value: "\t" if raw_value in ("tab", r"\t") else raw_value),
]


class ReadSettings(Settings):
    """The `read` section of a model or a job. An unset option is detected from the files."""

    format: Literal["parquet", "csv", "jsonl", "libsvm"] | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    delimiter: Separator | None = None
    escape: Separator | None = None
    decimal: Literal[".", ","] | None = None
    blank: Names = []
    columns: Names = []
    zero_based: bool = False
