"""The overhead of checkpoints on an uninterrupted solve, and the cost of saving and resuming."""

import tempfile
from pathlib import Path

from timing import time_call

import ergonet as en


def main(path):
    def solve_with_checkpoints(network):
        en.stationary(network, progress=en.Checkpoints(path))

    small = en.gallery.asymmetric_glass(10, beta=2)
    time_pairs = [
        (time_call(en.stationary, small), time_call(solve_with_checkpoints, small))
        for _ in range(60)
    ]
    baseline_seconds, checkpointed_seconds = map(min, zip(*time_pairs, strict=True))
    ratio = checkpointed_seconds / baseline_seconds
    print(f"N = 10: {baseline_seconds * 1e3:.1f} ms, and {ratio:.3f} times that with Checkpoints")

    large = en.gallery.asymmetric_glass(18, beta=1, update="sequential")
    checkpoints = en.Checkpoints(path)
    solve_seconds = time_call(en.stationary, large, progress=checkpoints)
    checkpoints.every = 0
    save_seconds = time_call(checkpoints.poll)
    resume_seconds = time_call(solve_with_checkpoints, large)
    print(
        f"N = 18, sequential: {solve_seconds:.1f} s to solve, {save_seconds:.3f} s to save "
        f"{path.stat().st_size / 1e6:.1f} MB, {resume_seconds:.2f} s to resume when finished"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "checkpoint"))
