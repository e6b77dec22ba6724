"""Translates a failed Spark job into the one error that explains it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from nightscore import errors, logs

# Spark passes a worker's exception to the driver only as traceback text.
_NIGHTSCORE_ERROR_PATTERN = re.compile(r"^nightscore\.[\w.]+\.(\w+): (.*)$", re.MULTILINE)
_MISSING_MODULE_PATTERN = re.compile(r"ModuleNotFoundError: No module named '(\w+)")
# Matched by name, so that code which may never use Spark does not have to import it.
_SPARK_ERROR_CLASSES = {"Py4JError", "PySparkException"}


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Raise Spark's errors as a `NightscoreError`, and log their stack traces."""
    try:
        yield
    except Exception as error:
        if _SPARK_ERROR_CLASSES.isdisjoint(base.__name__ for base in type(error).__mro__):
            raise
        logging.getLogger(__name__).exception("Spark failed")
        if worker_errors := _NIGHTSCORE_ERROR_PATTERN.findall(str(error)):
            class_name, message = worker_errors[-1]  # earlier matches are its causes
            raise getattr(errors, class_name, errors.DataError)(message) from None
        if match := _MISSING_MODULE_PATTERN.search(str(error)):
            raise errors.ServiceError(
                f"Spark's executors cannot import {match[1]}. Install it for their Python, "
                "or set PYSPARK_PYTHON to an interpreter that has it."
            ) from error
        cause = errors.summarize_error(error)
        raise errors.ServiceError(
            errors.redact_secrets(f"Spark failed: {cause}.{logs.get_log_hint()}")
        ) from error
