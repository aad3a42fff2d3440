"""Batch jobs: overhead per point, two ranks against one, memory, status and collect."""

import tempfile
import time
from collections import namedtuple
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from timing import measure_min_seconds, print_result, run_in_new_process

import ergonet as en
import ergonet_jobs as jobs
from ergonet_jobs.batch.directory import JobDirectory
from ergonet_jobs.batch.job_file import read_job

ALL_TASKS = ["stationary", "spectrum", "cycle-free"]
SweepTiming = namedtuple("SweepTiming", "total_seconds solve_seconds tenth_point_mb last_point_mb")


def write_job_file(directory, point_count, tasks, unit_count=8):
    path = Path(directory) / f"{point_count}.toml"
    if en.ranks_of().rank == 0:
        network = f'[network]\ngallery = "asymmetric_glass"\nn = {unit_count}\nbeta = 2'
        path.write_text(
            f"tasks = {tasks}\n{network}\n[sweep]\nseed = {{from = 1, to = {point_count}}}"
        )
    return path


def run_sweep(directory, point_count, tasks, unit_count=8):
    """Run a parameter sweep after a warm-up job, and return the fields of `SweepTiming`."""
    jobs.run(write_job_file(directory, 8, tasks, unit_count), f"{directory}/warm")
    process = psutil.Process()
    memory_samples = []

    def sample_memory(progress):
        if len(memory_samples) < 10 or progress.fraction > 0.99:
            memory_samples.append(process.memory_info().rss / 1e6)

    start = time.perf_counter()
    path = write_job_file(directory, point_count, tasks, unit_count)
    run = jobs.run(path, f"{directory}/out", progress=sample_memory)
    assert run.status.done == run.solved == point_count
    return time.perf_counter() - start, run.status.seconds, memory_samples[9], memory_samples[-1]


def time_sweep(*arguments, ranks):
    with tempfile.TemporaryDirectory() as directory:
        fields = run_in_new_process(
            "batch", "run_sweep", directory, *arguments, ranks=ranks, threads=1
        )
    return SweepTiming(*fields)


def benchmark_ranks_and_overhead():
    runs = [[time_sweep(1000, ["stationary"], ranks=n) for n in (1, 2)] for _ in range(2)]
    one_rank, two_ranks = (min(timings) for timings in zip(*runs, strict=True))
    print_result("1,000 stationary distributions at N = 8 on one rank, s", one_rank.total_seconds)
    print_result("two ranks against one", one_rank.total_seconds / two_ranks.total_seconds, 1.7)
    # Seconds per 1,000 points are milliseconds per point.
    overhead = one_rank.total_seconds - one_rank.solve_seconds
    print_result("overhead per point on one rank, ms", overhead, 10, is_lower_bound=False)
    overhead = 2 * two_ranks.total_seconds - two_ranks.solve_seconds
    print_result("overhead per point on two ranks, ms", overhead, 10, is_lower_bound=False)
    memory_ratio = one_rank.last_point_mb / one_rank.tenth_point_mb
    print_result(
        "memory at the last point over that at the 10th", memory_ratio, 1.05, is_lower_bound=False
    )
    total_seconds, solve_seconds, *_ = time_sweep(500, ALL_TASKS, 5, ranks=1)
    overhead = 2 * (total_seconds - solve_seconds)
    print_result("overhead per point of three tasks, ms", overhead, 10, is_lower_bound=False)


def create_filled_directory(directory, point_count, results):
    """Return a job directory in which every point holds the same results."""
    job = read_job(write_job_file(directory, point_count, ALL_TASKS))
    job_directory = JobDirectory(f"{directory}/{point_count}")
    job_directory.initialize(job)
    for point in map(job.get_point, range(point_count)):
        record = results.provenance | {"point": point.key, "parameters": point.parameters}
        en.save_sealed(
            job_directory.get_point_path(point.key), replace(results, provenance=record), sync=False
        )
    return job_directory.path


def benchmark_status_scaling():
    with tempfile.TemporaryDirectory() as directory:
        jobs.run(write_job_file(directory, 1, ALL_TASKS), f"{directory}/first")
        results = en.load(next(Path(directory).glob("first/points/*.h5")))
        small_directory, large_directory = (
            create_filled_directory(directory, point_count, results)
            for point_count in (1000, 10000)
        )
        assert jobs.status(large_directory).done == 10000
        for function in (jobs.status, jobs.collect):
            times = measure_min_seconds(
                3,
                small=partial(function, small_directory),
                large=partial(function, large_directory),
            )
            print_result(f"{function.__name__} of 10,000 points, s", times["large"])
            print_result(
                "  over that of 1,000", times["large"] / times["small"], 12, is_lower_bound=False
            )


if __name__ == "__main__":
    benchmark_ranks_and_overhead()
    benchmark_status_scaling()
