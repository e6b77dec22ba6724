"""What the readers of Spark's scan operators share."""

import re
from collections.abc import Iterator
from typing import Any

from pyarrow import fs

from nightscore.errors import redact_secrets
from nightscore.tables.files import SparkRequiredError, open_filesystem

# Hadoop and Iceberg print a path without percent-encoding, so it cannot be parsed as a URI.
_LOCATION_PATTERN = re.compile(r"(?P<store>[\w+.-]+:(//[^/]*)?)?(?P<path>/.*)", re.DOTALL)


class UnsupportedPlanError(SparkRequiredError):
    """Reading the plan's files directly might not give Spark's rows, for the given `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(redact_secrets(f"Spark reads the rows, because {reason}."))


class Storage:
    """Converts the locations of a scan's files, which must all be in one file system."""

    def __init__(self) -> None:
        self.filesystem: fs.FileSystem = fs.LocalFileSystem()
        self._store: str | None = None  # the scheme and authority, or "" for local files
        self._root = ""

    def get_path(self, location: str) -> str:
        """Return the path within `filesystem` of `location`, as Hadoop or Iceberg prints it."""
        match = _LOCATION_PATTERN.fullmatch(location)
        if not match:
            raise UnsupportedPlanError("a file has a relative location")
        store = (match["store"] or "").rstrip("/").removeprefix("file:")
        if self._store is None:
            self._store = store
            if store:
                self._open_store(store)
        elif store != self._store:
            raise UnsupportedPlanError("its files are in several file systems")
        return self._root.rstrip("/") + match["path"]

    def _open_store(self, store: str) -> None:
        try:
            self.filesystem, self._root = open_filesystem(f"{store}/")
        except SparkRequiredError as error:
            raise UnsupportedPlanError(f"its files are on {store}") from error


def get_class_name(java_object: Any) -> str:
    """Return the unqualified class name of `java_object`."""
    return java_object.getClass().getSimpleName()


def iter_scala(sequence: Any) -> Iterator[Any]:
    """Yield the elements of the Scala `sequence`."""
    vector = sequence.toVector()
    return map(vector.apply, range(vector.size()))
