"""Sends other libraries' log output to a file instead of the terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nightscore.errors import redact_secrets

_log_file: Path | None = None


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record))


def log_to_file(path: Path) -> None:
    """Log to `path`. If it is not writable, log output stays on the terminal."""
    global _log_file
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        logging.basicConfig(handlers=[handler], level=logging.INFO, force=True)
        logging.getLogger("py4j").setLevel(logging.WARNING)
        # PySpark gives these handlers of their own, which print JVM stack traces.
        logging.getLogger("SQLQueryContextLogger").setLevel(logging.CRITICAL)
        logging.getLogger("DataFrameQueryContextLogger").setLevel(logging.CRITICAL)
        logging.captureWarnings(True)
        os.environ["MLFLOW_CONFIGURE_LOGGING"] = "false"
        _log_file = path


def get_log_hint() -> str:
    """Return a sentence that names the log file, to append to an error message."""
    return f" Details are in {_log_file}." if _log_file else ""


@contextmanager
def redirect_subprocess_output() -> Iterator[None]:
    """Make processes started in this block, such as Spark's JVM, write to the log file."""
    if _log_file is None:
        yield
        return
    sys.stdout.flush()
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with _log_file.open("ab") as log:
            for stream in originals:
                os.dup2(log.fileno(), stream)
        yield
    finally:
        for stream, original in originals.items():
            os.dup2(original, stream)
            os.close(original)
