"""Batch jobs that test_jobs_parallel.py runs under mpiexec, in the directory of their job files."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import ergonet as en
import ergonet_jobs as jobs
from ergonet.runtime import memory
from ergonet.runtime.threads import get_threads_per_rank
from ergonet_jobs.batch import scheduler, worker
from ergonet_jobs.batch.directory import JobDirectory
from ergonet_jobs.batch.job_file import read_job
from ergonet_jobs.tasks.registry import TASKS

WORLD = en.ranks_of()
STATIONARY_TASK = TASKS["stationary"]


def run_job(
    output_directory,
    before_run=lambda context: None,
    plan=STATIONARY_TASK.plan,
    job="job.toml",
    **options,
):
    """Run a job, and call `before_run` before each stationary solve."""

    def run_task(context):
        before_run(context)
        return STATIONARY_TASK.run(context)

    TASKS["stationary"] = replace(STATIONARY_TASK, run=run_task, plan=plan)
    return jobs.run(job, output_directory, **options)


def is_first_point(context):
    return (context.network.size, context.network.beta[0]) == (11, 1)


def get_group_sizes(output_directory):
    keys = jobs.collect(output_directory).point
    records = [en.read_seal(f"{output_directory}/points/{key}.h5") for key in keys]
    return [record["tasks"]["stationary"]["ranks"] for record in records]


def check_a_busy_rank_0_blocks_no_other_rank():
    def block_rank_0(context):
        thread_counts.append(get_threads_per_rank(en.ranks_of(context.comm)))
        if len(thread_counts) == 1:
            WORLD.allgather_object(None)  # Wait until each rank has claimed a point.
            while WORLD.rank == 0 and jobs.status("single_ranks").pending > 1:
                time.sleep(0.02)

    thread_counts = []
    assert run_job("single_ranks", block_rank_0).solved == 6
    assert WORLD.allgather_object(len(thread_counts))[0] == 1
    assert set(thread_counts) == {get_threads_per_rank(WORLD)}
    assert not list(Path("single_ranks").glob(".*")) or WORLD.rank > 0


def check_group_size_increases_with_cost():
    def plan_task(context):
        unit_count = context.network.size
        if unit_count == 3 and context.comm.size < 2:
            raise en.TooLarge("too large for one rank")
        return en.Plan("any", 1, 1, scheduler.LONG_POINT_SECONDS if unit_count in (4, 5) else 0)

    def plan_one_long_point(context):
        return en.Plan("any", 1, 1, 99 if is_first_point(context) else 0)

    # With a long point for every rank, only the one that does not fit gets a group.
    run_job("sized_groups", plan=plan_task)
    assert get_group_sizes("sized_groups") == [1, WORLD.size, 1, 1, 1, 1]
    run_job("long", plan=plan_one_long_point, job="small.toml")
    assert get_group_sizes("long") == [WORLD.size, 1, 1, 1]
    run_job("pairs", group_size=2)
    assert get_group_sizes("pairs") == [WORLD.size] * 6


def check_groups_divide_the_available_memory():
    required_bytes = WORLD.allgather_object(0.8 * memory._spare_on_host())[0]
    with en.crews(WORLD, 1) as group:
        try:
            memory.check_memory(group.ranks, required_bytes, "it", "none")
        except en.TooLarge:
            return
    raise AssertionError("each rank assumed that all of the memory is available")


def check_an_exception_fails_one_point():
    def raise_error(context):
        if is_first_point(context):
            raise RuntimeError("a bug")

    for group_size in (1, 2):
        result = run_job(f"crash{group_size}", raise_error, job="small.toml", group_size=group_size)
        assert (result.status.done, result.failed) == (3, 1)


def check_a_signal_to_one_rank_stops_its_group_inside_a_solve():
    def record_progress(task_progress):
        steps.append(task_progress.steps)
        if task_progress.steps == 3 and WORLD.rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    steps = []
    result = run_job("stopped", group_size=2, progress=record_progress)
    assert (result.stopped, result.status.done, max(steps)) == (True, 0, 3)


def check_crashed_points_run_after_long_points():
    job = read_job("small.toml")
    order = []
    if WORLD.rank == 0:
        directory = JobDirectory("crashed")
        directory.initialize(job)
        for index, crash_count in ((0, 2), (1, 1)):
            directory.attempt_log.add_attempts(job.get_point(index).key, crash_count)

    def record_order(context):
        order.append((jobs.status("crashed").done, context.network.beta[0]))

    def plan_task(context):
        return en.Plan("any", 1, 1, 99 if context.network.beta[0] == 2 else 0)

    run_job("crashed", record_order, plan_task, "small.toml")
    assert all(done_count >= 2 for done_count, beta in order if beta == 1) and order[-1] == (3, 1)
    assert get_group_sizes("crashed")[:2] == [WORLD.size, 1]


def raise_on_one_rank_of_a_group():
    def raise_error(context):
        if WORLD.rank == 1:
            raise RuntimeError("only on rank 1")

    worker.BARRIER_TIMEOUT_SECONDS = 0.2
    run_job("aborted", raise_error, job="small.toml", group_size=2)


if __name__ == "__main__":
    check_crashed_points_run_after_long_points()
    check_a_busy_rank_0_blocks_no_other_rank()
    check_group_size_increases_with_cost()
    check_groups_divide_the_available_memory()
    check_an_exception_fails_one_point()
    check_a_signal_to_one_rank_stops_its_group_inside_a_solve()
    if WORLD.size == 2:
        raise_on_one_rank_of_a_group()  # Must be last, because it aborts all ranks.
