"""Run by mpiexec with three ranks: compares every iteration's sums, then crashes one rank."""

from nightscore.execution.partitioned.mpi import distribute_to_ranks, get_communicator, run_as_root


def crash_on_rank_1(_blocks):
    return 1 / (get_communicator().rank - 1)


with run_as_root() as is_root:
    if is_root:
        from distributed.test_objective import (
            assert_same_sums,
            build_objective,
            make_objective,
            make_partitions,
        )

        with distribute_to_ranks(make_partitions("tier", [0, 7, 7, None])) as data:
            for solver in ("lbfgs", "newton"):
                assert_same_sums(make_objective("tier"), [build_objective(data, "tier")], solver, 5)
            print("the sums agree", flush=True)
            data.reduce(crash_on_rank_1)
print("survived")
