"""Partitions on MPI ranks. Rank 0 drives the training, and broadcasts tasks that all ranks run."""

import operator
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from nightscore.errors import NightscoreError, ServiceError, SettingsError, summarize_error
from nightscore.execution.partitioned.base import LocalPartitionedData, PartitionedData, Transform

_POLL_INTERVAL_SECONDS = 0.0005
_local_partitions: list[LocalPartitionedData] = []  # this rank's, indexed by handle


def is_mpi_launch() -> bool:
    """Return whether an MPI launcher started this process as one of several, without using MPI."""
    return any(os.environ.get(name, "1") != "1" for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))


def get_communicator() -> Any:
    """Initialize MPI if necessary, and return COMM_WORLD."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ServiceError(
            f"MPI is not available: {summarize_error(error)}. Install nightscore[mpi]."
        ) from error
    return MPI.COMM_WORLD


@contextmanager
def run_as_root() -> Iterator[bool]:
    """Yield True on rank 0. Other ranks run its tasks until it exits, and then yield False."""
    if not is_mpi_launch():
        yield True
    elif get_communicator().rank == 0:
        try:
            yield True
        finally:
            _broadcast_task(None)
    else:
        while task := _broadcast_task(None):
            _run_task(*task)
        yield False


@dataclass(frozen=True)
class MpiPartitionedData(PartitionedData):
    """One partition on each rank. `handle` identifies it on all of them."""

    handle: int

    def map(self, transform: Transform) -> MpiPartitionedData:
        return self._derive_data(operator.methodcaller("map", transform))

    def extend(self, transform: Transform) -> MpiPartitionedData:
        return self._derive_data(operator.methodcaller("extend", transform))

    def reduce[T](self, function: Callable[..., T], merge: Callable[[T, T], T] = operator.add) -> T:
        return _run_on_all_ranks(partial(_reduce_partition, self.handle, function), merge)

    def _derive_data(self, derive: Callable[..., LocalPartitionedData]) -> MpiPartitionedData:
        handle = _run_on_all_ranks(partial(_derive_partition, self.handle, derive), max)
        return MpiPartitionedData(handle)


@contextmanager
def distribute_to_ranks(partitions: Sequence[list[Any]]) -> Iterator[MpiPartitionedData]:
    """Give each rank its element of `partitions`, and free them when the block exits."""
    if get_communicator().rank:
        raise SettingsError("Only `nightscore train` runs under mpiexec. Run this without mpiexec.")
    try:
        yield MpiPartitionedData(_run_on_all_ranks(partial(_store_partition, partitions), max))
    finally:
        _run_on_all_ranks(_clear_partitions, max)


def _run_on_all_ranks[T](function: Callable[[], T], merge: Callable[[T, T], T]) -> T:
    result = _run_task(*_broadcast_task((function, merge)))
    if isinstance(result, NightscoreError):
        raise result
    return result


def _broadcast_task(task: Any) -> Any:
    # A blocking call would spin, and compete for a core with rank 0 while that works alone.
    barrier = get_communicator().Ibarrier()
    while not barrier.Test():
        time.sleep(_POLL_INTERVAL_SECONDS)
    return get_communicator().bcast(task)


def _run_task[T](function: Callable[[], T], merge: Callable[[T, T], T]) -> Any:
    """Return a `NightscoreError` from any rank as the result. Any other error aborts all ranks."""
    from threadpoolctl import threadpool_limits

    def merge_results(first: Any, second: Any) -> Any:
        errors = [result for result in (first, second) if isinstance(result, NightscoreError)]
        return errors[0] if errors else _capture_error(partial(merge, first, second))

    try:
        with threadpool_limits(1, "blas"):
            return get_communicator().allreduce(_capture_error(function), merge_results)
    except BaseException:
        if get_communicator().size > 1:
            traceback.print_exc()
            time.sleep(1)  # on an abort, the launcher drops output that it has not yet forwarded
            get_communicator().Abort(1)
        raise


def _capture_error[T](function: Callable[[], T]) -> T | NightscoreError:
    try:
        return function()
    except NightscoreError as error:
        return error


def _store_partition(partitions: Sequence[list[Any]]) -> int:
    _local_partitions.append(LocalPartitionedData([(partitions[get_communicator().rank],)]))
    return len(_local_partitions) - 1


def _derive_partition(handle: int, derive: Callable[..., LocalPartitionedData]) -> int:
    _local_partitions.append(derive(_local_partitions[handle]))
    return len(_local_partitions) - 1


def _reduce_partition[T](handle: int, function: Callable[..., T]) -> T:
    return _local_partitions[handle].reduce(function)


def _clear_partitions() -> int:
    _local_partitions.clear()
    return 0
