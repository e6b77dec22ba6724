"""The base of the formats that read through another format."""

from dataclasses import dataclass

from pyarrow import fs

from nightscore.tables.files import DataFile
from nightscore.tables.source import FileFormat, FileSplit


@dataclass(frozen=True)
class WrapperFormat(FileFormat):
    """Changes the rows or columns of `file_format`, and keeps its splits."""

    file_format: FileFormat

    @property
    def base_format(self) -> FileFormat:
        return self.file_format.base_format

    def split_file(
        self, filesystem: fs.FileSystem, file: DataFile, split_count: int
    ) -> list[FileSplit]:
        return self.file_format.split_file(filesystem, file, split_count)
