"""Failures of one model, job or day, which must not stop the others."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from nightscore.errors import NightscoreError, PublishBlockedError, redact_secrets, summarize_error


@dataclass(frozen=True)
class StepFailure:
    subject: str  # a model or a job
    error: str
    is_blocked: bool = False

    @classmethod
    def from_error(cls, subject: str, error: Exception) -> Self:
        """Log `error` with its traceback, and return it as a failure of `subject`."""
        logging.getLogger(__name__).error("%s failed", subject, exc_info=error)
        message = str(error)
        if not isinstance(error, NightscoreError):
            message = f"{type(error).__name__}: {summarize_error(error)}."
        return cls(subject, redact_secrets(message), isinstance(error, PublishBlockedError))


def raise_failures(results: Iterable[object]) -> None:
    """Raise if `results` has a failure: PublishBlockedError if every failure is a block."""
    failures = [result for result in results if isinstance(result, StepFailure)]
    errors = [f"{item.subject}: {item.error}" for item in failures if not item.is_blocked]
    blocks = [item.error for item in failures if item.is_blocked]
    if errors:
        raise NightscoreError("\n".join(errors + blocks))
    if blocks:
        raise PublishBlockedError("\n".join(blocks))
