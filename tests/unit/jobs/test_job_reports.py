"""A job's table and its report."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ergonet_jobs as jobs
from ergonet_jobs.batch.job_file import read_job
from ergonet_jobs.batch.plots import Axis, Layout, compute_seed_statistics
from ergonet_jobs.tasks.registry import TASKS
from job_support import (
    GLASS,
    ReportPage,
    invoke_cli,
    working_directory,  # noqa: F401  (a fixture)
    write_job,
)
from paths import REPOSITORY_ROOT

EXAMPLES = sorted((REPOSITORY_ROOT / "jobs/examples").glob("*.toml"))


def test_column_names_and_option_names_are_unique():
    columns = [name for task in TASKS.values() for name in task.columns]
    options = {item for task in TASKS.values() for item in task.defaults.items()}
    names = [*columns, *(name for name, _ in options), "status", "reason", "point", "current"]
    assert len(set(names)) == len(names)


def test_user_text_is_escaped_in_the_table_and_the_report():
    names = ["=1+1", "<script>$x^$", "007"]
    for weight, name in enumerate(names):
        Path(name).write_text(f"0 {weight + 1}\n{weight + 1} 0\n")
    sweep = f"weights = {json.dumps(names)}\ngain = [0.2, 0.75, -1]"
    jobs.run(write_job(sweep, "", ["cycle-free"]), "out")
    with Path("out/results.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [row["weights"] for row in rows[::3]] == ["'=1+1", names[1], "'007"]
    assert rows[2]["gain"] == "-1.0" and list(jobs.collect("out").weights[::3]) == names

    page = ReportPage(jobs.report("out"))
    assert not page.tags & {"script", "link"} and names[1] in page.text
    assert "gain must be positive" in page.text and "3 failed" in page.text
    verdicts = set(re.findall(r"<!-- (.*?) -->", page.images["verdict against gain and weights"]))
    assert {"cycles", "cycle-free", "no result", "=1+1"} <= verdicts


def test_control_characters_are_escaped_in_the_table_the_report_and_the_terminal():
    Path("[red]\x1b[2J\u202e.txt").write_text("invalid")
    Path(write_job('weights = ["w.npy", "*.txt"]', "")).rename(path := "\x1b<b>.toml")
    outputs = [
        invoke_cli("run", path, *arguments).stdout for arguments in (["--plan"], ["--out", "out"])
    ]
    outputs += [Path("out/results.csv").read_text(), ReportPage(jobs.report("out")).text]
    for text in outputs:
        assert r"[red]\x1b[2J\u202e.txt" in text and not {"\x1b", "\u202e"} & set(text)


def test_layout_and_seed_statistics_match_pandas():
    sweep = 'seed = [3, 1]\nresponse = ["tanh", "sign"]\nbeta = [4, 1, 2, 3]\nalpha = [1, 0.5, 0.2]'
    job = read_job(write_job(sweep, GLASS))
    frame = pd.DataFrame(itertools.product(*job.sweep.values()), columns=list(job.sweep))
    frame["value"] = np.random.default_rng(0).random(len(frame))
    frame.loc[5, "value"] = np.nan
    layout = Layout(job)
    mean, error, _ = compute_seed_statistics(layout.reshape_column(1e-200 * frame.value.to_numpy()))
    groups = frame[frame.response == "sign"].groupby(["alpha", "beta"]).value
    assert (layout.format_panel_title(1), layout.x_axis.values) == ("response = sign", [1, 2, 3, 4])
    np.testing.assert_allclose(mean[1].ravel(), 1e-200 * groups.mean())
    np.testing.assert_allclose(error[1].ravel(), 1e-200 * groups.sem())
    assert Axis("x", [0.1, 1, 10]).is_logarithmic and not Axis("x", [*range(1, 100)]).is_logarithmic


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_a_sample_of_each_example_runs_and_is_reported(example):
    run = jobs.run(example, "out", part=f"1/{read_job(example).point_count // 2 + 3}")
    assert (run.solved, run.failed) == (2, 0)
    assert ReportPage(jobs.report("out")).images
