"""When the daily DAG runs, and which date a run handles."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator, Field

from nightscore.config.parsing import Name, Settings
from nightscore.errors import suggest_name

_CRON_FIELDS = {"minute": 59, "hour": 23, "day": 31, "month": 12, "weekday": 7}


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except LookupError, ValueError, OSError:
        valid_names = sorted(available_timezones())
        raise ValueError(f"unknown time zone {name!r}. {suggest_name(name, valid_names)}") from None
    return name


def _check_cron(cron: str) -> str:
    if not re.fullmatch(r"@\w+|(\S+\s+){4}\S+", cron.strip()):
        raise ValueError(
            f'{cron!r} is not a cron expression. Write five fields, as in "0 2 * * *".'
        )
    for part, (name, max_value) in zip(cron.split(), _CRON_FIELDS.items(), strict=False):
        if any(int(number) > max_value for number in re.findall(r"(?<![/#\d])\d{1,9}", part)):
            raise ValueError(f"{cron!r} has {part} for its {name}, and the maximum is {max_value}.")
    return cron.strip()


def _parse_duration(raw_value: Any) -> timedelta:
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhd])", str(raw_value).strip())
    if not match or not float(match[1]):
        raise ValueError(f"{raw_value!r} is not a duration. Write it as 30s, 10m, 6h or 1d.")
    return timedelta(seconds=float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]])


Duration = Annotated[timedelta, BeforeValidator(_parse_duration)]


class NotifySettings(Settings):
    notifier: str  # the import path of an Airflow notifier
    arguments: dict[str, Any] = {}


class ScheduleSettings(Settings):
    cron: Annotated[str, AfterValidator(_check_cron)] = "0 2 * * *"
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    name: Name = "nightscore"
    input_timeout: Duration = timedelta(hours=6)
    input_poll: Duration = timedelta(minutes=2)
    input_quiet: Duration | None = None
    retries: int = Field(2, ge=0)
    retry_delay: Duration = timedelta(minutes=2)
    train_timeout: Duration = timedelta(hours=2)
    score_timeout: Duration = timedelta(hours=6)
    approval_timeout: Duration = timedelta(hours=23)
    deadline: Duration = timedelta(hours=4)
    notify: NotifySettings | None = None

    def get_last_complete_day(self, moment: datetime | None = None) -> date:
        """Return the day before `moment`, which defaults to now, in the schedule's time zone."""
        local = (moment or datetime.now(UTC)).astimezone(ZoneInfo(self.timezone))
        return local.date() - timedelta(days=1)
