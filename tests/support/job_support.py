"""Fixtures and helpers for the tests of batch jobs."""

import base64
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from ergonet_jobs.batch.job_file import read_job
from ergonet_jobs.cli import app
from ergonet_jobs.tasks.registry import TASKS

GLASS = 'gallery = "glass"\nn = 3'
HEBBIAN = 'gallery = "hebbian"'


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("w.npy", [[0.5]])


def write_job(sweep="beta = [1, 2]", network='weights = "w.npy"', tasks=("stationary", "spectrum")):
    text = f"tasks = {json.dumps(tasks)}\n[network]\n{network}\n[sweep]\n{sweep}\n"
    Path("job.toml").write_text(text)
    return "job.toml"


def get_point_keys(path):
    job = read_job(path)
    return [job.get_point(index).key for index in range(job.point_count)]


def get_point_mtimes():
    return {file.name: file.stat().st_mtime_ns for file in Path("out/points").glob("*.h5")}


def spy_on_task(monkeypatch, task_name, before_run=lambda context: None):
    """Return a list that records the β of each later run of the task `task_name`."""
    task, betas = TASKS[task_name], []

    def run_task(context):
        betas.append(context.network.beta[0])
        before_run(context)
        return task.run(context)

    monkeypatch.setitem(TASKS, task_name, replace(task, run=run_task))
    return betas


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


class ReportPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.images = {}  # The SVG text of each image, by its alt text.
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if source := attributes.get("src"):
            svg = source.removeprefix("data:image/svg+xml;base64,")
            self.images[attributes["alt"]] = base64.b64decode(svg, validate=True).decode()

    def handle_data(self, data):
        self.text += data
