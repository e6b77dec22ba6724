"""The errors that a user can fix. Each message names the cause, the value and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class NightscoreError(Exception):
    """Printed as one message, with no traceback."""


class SettingsError(NightscoreError):
    """A settings file or an argument is invalid."""


class DataError(NightscoreError):
    """A table is missing, unreadable, or incompatible with the model."""


class IncompleteInputError(DataError):
    """The input exists, but its writer has not finished."""


class PublishBlockedError(NightscoreError):
    """A check prevented a day from being published."""


class ModelError(NightscoreError):
    """A model is unknown, corrupt, or cannot be reproduced exactly."""


class ServiceError(NightscoreError):
    """Spark, MLflow or the storage failed. A retry may succeed."""


class NightscoreWarning(UserWarning):
    """A fact that the user should know. The command line prints it on standard error."""


def format_values(values: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` of `values` as a comma-separated list, for a message."""
    items = [repr(value) for value in islice(values, limit + 1)]
    if len(items) > limit:
        items[-1] = "..."
    return ", ".join(items)


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or lists them."""
    by_lower_case = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[matches[0]]!r}?"
    if not by_lower_case:
        return "There are none."
    return f"Known: {format_values(by_lower_case.values(), 12)}."


def summarize_error(error: BaseException) -> str:
    """Return the first line of another library's `error`, without its stack trace."""
    error = getattr(error, "java_exception", None) or error
    # deltalake puts each cause on a separate line, after a colored arrow.
    text = re.sub(r"\s*\x1b\[31m↳\x1b\[0m", ":", str(error))
    return (text.strip() or type(error).__name__).splitlines()[0].rstrip(".")


def is_uri(location: str) -> bool:
    """Return whether `location` starts with a URI scheme."""
    return re.match(r"[A-Za-z][\w+.-]+:/", location) is not None


def redact_secrets(text: str) -> str:
    """Remove the credentials and the query from every URI in `text`."""
    text = re.sub(r"(://)[^\s/:]*:\S*@", r"\1***@", text)
    text = re.sub(r"(https?://)[^\s/:@]+@", r"\1***@", text)  # a token in place of a user name
    text = re.sub(r"(sc://[^\s;]*);\S*", r"\1", text)  # Spark Connect's token
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)
