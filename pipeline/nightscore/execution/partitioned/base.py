"""The interface of a training engine, and its implementation on this process's threads."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from typing import Any

type Transform = Callable[..., Iterable[Any]]
type Partition = tuple[list[Any], ...]


class PartitionedData(ABC):
    """Rows divided among workers.

    A partition is one or more lists, which a function receives as its arguments. Functions may be
    sent to other machines, and may run again after a failure.
    """

    @abstractmethod
    def map(self, transform: Transform) -> PartitionedData:
        """Return partitions whose one list is what `transform` yields. Workers cache the list."""

    @abstractmethod
    def extend(self, transform: Transform) -> PartitionedData:
        """As `map`, but append the output of `transform` to each partition's lists."""

    @abstractmethod
    def reduce[T](self, function: Callable[..., T], merge: Callable[[T, T], T] = operator.add) -> T:
        """Apply `function` to each partition, which may be empty, and `merge` the results."""


@dataclass(frozen=True)
class LocalPartitionedData(PartitionedData):
    """Partitions in this process, with one thread for each."""

    partitions: Sequence[Partition]

    def map(self, transform: Transform) -> LocalPartitionedData:
        return LocalPartitionedData(self._run_tasks(lambda *lists: (list(transform(*lists)),)))

    def extend(self, transform: Transform) -> LocalPartitionedData:
        return LocalPartitionedData(
            self._run_tasks(lambda *lists: (*lists, list(transform(*lists))))
        )

    def reduce[T](self, function: Callable[..., T], merge: Callable[[T, T], T] = operator.add) -> T:
        return reduce(merge, self._run_tasks(function))

    def _run_tasks[T](self, function: Callable[..., T]) -> list[T]:
        if len(self.partitions) == 1:
            return [function(*self.partitions[0])]
        with ThreadPoolExecutor(len(self.partitions)) as pool:
            return list(pool.map(lambda partition: function(*partition), self.partitions))
