"""Reading large text files, as the ratio of each baseline's time to Ergonet's."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse
from timing import measure_min_seconds, print_result

import ergonet as en

EDGE_COUNT = 10**6
UNIT_COUNT = 10**5
MATRIX_SIZE = 1000


def read_edges_with_pandas(path):
    frame = pd.read_csv(path)
    endpoints, names = pd.factorize(pd.concat([frame.source, frame.target]))
    sources, targets = endpoints[:EDGE_COUNT], endpoints[EDGE_COUNT:]
    return sparse.csr_array((frame.weight, (targets, sources)), shape=(len(names),) * 2)


def compare_readers(label, path, **baselines):
    baselines = {name: partial(read, path) for name, read in baselines.items()}
    times = measure_min_seconds(2, ergonet=partial(en.read_weights, path), **baselines)
    print_result(f"{label}, seconds", times["ergonet"])
    for name in baselines:
        print_result(f"{label}, {name}", times[name] / times["ergonet"])


def main(directory):
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(0, UNIT_COUNT, (2, EDGE_COUNT))
    weights = rng.normal(size=EDGE_COUNT)
    for label, prefix in [("numbered edges", ""), ("named edges", "g")]:
        edges = zip(sources.tolist(), targets.tolist(), weights.tolist(), strict=True)
        lines = "".join(
            f"{prefix}{source},{prefix}{target},{weight}\n" for source, target, weight in edges
        )
        (directory / "edges.csv").write_text("source,target,weight\n" + lines)
        compare_readers(label, directory / "edges.csv", pandas=read_edges_with_pandas)
    np.savetxt(directory / "w.csv", rng.normal(size=(MATRIX_SIZE, MATRIX_SIZE)), delimiter=",")
    compare_readers("matrix", directory / "w.csv", loadtxt=partial(np.loadtxt, delimiter=","))
    scipy.io.mmwrite(directory / "w.mtx", sparse.coo_array((weights, (targets, sources))))
    compare_readers(
        "Matrix Market",
        directory / "w.mtx",
        mmread=lambda path: scipy.io.mmread(path, spmatrix=False).tocsr(),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
