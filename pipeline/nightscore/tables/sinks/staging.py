"""Private directories for runs to write in. Each is deleted after its run ends or crashes."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

_RUN_ID_LENGTH = 12
_RUN_LOCK_FILE = "alive"


@dataclass(frozen=True)
class StagingArea:
    """A run locks a file in its directory. The operating system releases the lock on a crash."""

    root: Path
    before_delete: Callable[[Path], None] | None = None  # receives an ended run's directory

    def get_lock(self) -> FileLock:
        """Return the lock that serializes all runs' changes to the area and to its table."""
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "lock")

    @contextmanager
    def create_run_directory(self) -> Iterator[Path]:
        """Yield a new directory, and delete it on exit together with those of crashed runs."""
        directory = self.root / uuid.uuid4().hex[:_RUN_ID_LENGTH]
        run_lock = FileLock(directory / _RUN_LOCK_FILE)
        try:
            self.delete_orphans()
            with self.get_lock():
                directory.mkdir()
                run_lock.acquire()
            yield directory
        finally:
            run_lock.release()
            self.delete_orphans()

    def list_orphans(self) -> list[str]:
        """Return the directories of the runs that have ended."""
        if not self.root.exists():
            return []
        with self.get_lock():
            return [str(directory) for directory in self._iter_orphans()]

    def delete_orphans(self) -> None:
        """Delete the directories of the runs that have ended."""
        with self.get_lock():
            for directory in self._iter_orphans():
                if self.before_delete:
                    self.before_delete(directory)
                shutil.rmtree(directory, ignore_errors=True)

    def _iter_orphans(self) -> Iterator[Path]:
        directories = sorted(self.root.glob("[0-9a-f]" * _RUN_ID_LENGTH))
        return (directory for directory in directories if not _is_run_active(directory))


def _is_run_active(directory: Path) -> bool:
    try:
        with FileLock(directory / _RUN_LOCK_FILE, blocking=False):
            return False
    except Timeout:
        return True
