"""Headers that declare 10^12 entries are rejected for their size, in a process limited to 2 GB."""

import os
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import scipy.io
from scipy import sparse

from unit.io.test_reading_arrays import COORDINATE_BANNER
from unit.io.test_reading_workbooks import EDGES, edit_workbook_xml, write_workbook

UNIT_COUNT, HUGE_COUNT = 10**6, 10**12
SCRIPT = """
import pathlib, resource
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)
import ergonet as en, psutil
for path in sorted(pathlib.Path().iterdir()):
    readers = [en.read_weights]
    if path.name in ("dense.npy", "size.xlsx"):
        readers += [en.read_values, en.read_patterns, en.read_states]
    for read in readers:
        try:
            print(path, "was read:", read(path))
        except en.Error as error:
            print(error)
        assert psutil.Process().memory_info().rss < 4e8, path
"""


def write_oversized_headers(directory):
    with (directory / "dense.npy").open("wb") as stream:
        header = {"descr": "<f8", "fortran_order": False, "shape": (UNIT_COUNT, UNIT_COUNT)}
        np.lib.format.write_array_header_1_0(stream, header)
    with zipfile.ZipFile(directory / "dense.npz", "w") as archive:
        archive.write(directory / "dense.npy", "W.npy")
    sparse.save_npz(directory / "units.npz", sparse.coo_array((HUGE_COUNT, HUGE_COUNT)))
    for name, text in {
        "entries.mtx": f"{COORDINATE_BANNER}real general\n9 9 {HUGE_COUNT}\n1 1 1\n",
        "units.mtx": f"{COORDINATE_BANNER}real general\n{HUGE_COUNT} {HUGE_COUNT} 1\n1 1 1\n",
        "dense.mtx": f"%%MatrixMarket matrix array real general\n{UNIT_COUNT} {UNIT_COUNT}\n",
        "edges.gset": f"9 {HUGE_COUNT}\n1 2 1\n",
        "units.gset": f"{HUGE_COUNT} 1\n1 2 1\n",
    }.items():
        (directory / name).write_text(text)
    for version in "45":
        scipy.io.savemat(path := directory / f"v{version}.mat", {"W": np.eye(3)}, format=version)
        sizes = struct.pack("ii", 3, 3), struct.pack("ii", UNIT_COUNT, UNIT_COUNT)
        path.write_bytes(path.read_bytes().replace(*sizes))
    for name in ("dense.h5", "v73.mat"):
        with h5py.File(directory / name, "w", userblock_size=512) as file:
            file.create_dataset("W", (UNIT_COUNT, UNIT_COUNT), float, chunks=(8, 8))
    with h5py.File(directory / "entries.h5", "w") as file:
        file["indptr"] = [0, HUGE_COUNT]
        for dataset_name in ("data", "indices"):
            file.create_dataset(dataset_name, (HUGE_COUNT,), int, chunks=(8,))
    np.array([1211216, UNIT_COUNT, UNIT_COUNT, HUGE_COUNT], ">i8").tofile(
        directory / "entries.petsc"
    )
    edit_workbook_xml(write_workbook(directory / "size.xlsx", one=EDGES), "A1:C4", f"A1:ALL{10**9}")
    edit_workbook_xml(
        write_workbook(directory / "row.xlsx", one=EDGES), '<row r="4"', f'<row r="{HUGE_COUNT}"'
    )


def test_oversized_headers_are_rejected_before_allocating(tmp_path):
    write_oversized_headers(tmp_path)
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # each BLAS thread reserves address space
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert process.returncode == 0, process.stderr
    messages = [line.split(": ", 1) for line in process.stdout.splitlines()]
    assert {name for name, _ in messages} == {path.name for path in tmp_path.iterdir()}
    causes = {"row.xlsx": "a sheet is limited", "entries.petsc": "it is truncated"}
    for name, message in messages:
        assert message.startswith(causes.get(name, f"it declares {HUGE_COUNT} ")), (name, message)
