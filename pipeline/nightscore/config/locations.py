"""Paths and URIs in settings: relative to the project, with an optional `{date}`."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from nightscore.errors import is_uri

_DATE_FIELD = re.compile(r"\{date(?::([^{}]+))?\}")


def check_template(template: str) -> str:
    """Return `template`, or raise ValueError if it is not a valid path template."""
    if not template.strip():
        raise ValueError("the path is empty. Name a file or a directory.")
    if re.search("[{}]", _DATE_FIELD.sub("", template)):
        raise ValueError("only {date} or a form like {date:%Y%m%d} is allowed in braces.")
    return template


@dataclass(frozen=True)
class Location:
    """Files whose day is in the path `template`, or else in `date_column`, or that are undated."""

    template: str
    root: Path
    date_column: str | None = None
    timezone: str = "UTC"  # in which an instant in `date_column` has its day

    @property
    def has_date_field(self) -> bool:
        return _DATE_FIELD.search(self.template) is not None

    @property
    def is_dated(self) -> bool:
        return self.has_date_field or self.date_column is not None

    def for_date(self, day: date) -> str:
        """Return the absolute path or URI for `day`."""
        text = _DATE_FIELD.sub(lambda field: day.strftime(field[1] or "%Y-%m-%d"), self.template)
        return text if is_uri(text) else str(self.root / Path(text).expanduser())
