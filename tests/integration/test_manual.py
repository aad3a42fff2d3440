"""The manual's examples run, its links resolve, and it lists every public name."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import io, sparse

import ergonet as en
import ergonet_jobs
from ergonet_jobs.cli import main
from paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
# These install, test or time the product. The tests marked `deployment` follow clusters.md.
SKIPPED_COMMAND_PREFIXES = ("python3.14 ", "pip ", "demo", "test", "benchmark")


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands(page):
    if page.name == "clusters.md":
        return []
    text = "".join(find_code_blocks(page, "sh")).replace("\\\n", "")
    lines = [line.removeprefix("./run ") for line in text.splitlines()]
    return [line for line in lines if line and not line.startswith(SKIPPED_COMMAND_PREFIXES)]


def parametrize_pages(predicate):
    return pytest.mark.parametrize("page", list(filter(predicate, PAGES)), ids=lambda p: p.name)


@pytest.fixture
def example_input_files(tmp_path, monkeypatch):
    """Create the input files of the manual's commands."""
    monkeypatch.chdir(tmp_path)
    patterns = ["++++----", "+-+-+-+-", "++--++--"]
    weights = en.hebbian(patterns).weights
    np.savetxt("w.csv", weights, delimiter=",")
    io.mmwrite("w.mtx", sparse.coo_array(weights))
    np.savetxt("theta.txt", np.linspace(-0.1, 0.1, 8))
    Path("patterns.txt").write_text("\n".join(patterns))
    Path("connectome.csv").write_text("pre,post,type,weight\na,b,electrical,2\nb,c,chemical,1\n")
    Path("graph.gset").write_text("4 4\n1 2 1\n2 3 1\n3 4 1\n4 1 1\n")
    Path("script.py").write_text("import ergonet as en\nen.stationary(en.gallery.ring(4))\n")
    Path("jobs").symlink_to(REPOSITORY_ROOT / "jobs")


@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(find_code_blocks(page, "python")), namespace)

    assert namespace["en"] is en
    for figure in re.findall(r"\]\(([\w-]+\.png)\)", page.read_text()):
        assert (tmp_path / figure).stat().st_size > 5000


@parametrize_pages(find_commands)
def test_commands_run(page, example_input_files, launch, monkeypatch):
    for line in find_commands(page):
        if line.startswith("ergonet "):  # Running in this process saves a second per command.
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as exit_info:
                main()
            assert not exit_info.value.code, line
        else:
            process = launch("bash", "-c", line)
            assert process.returncode == 0, (line, process.stderr)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@parametrize_pages(bool)
def test_links_resolve(page):
    for link_path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / link_path if link_path else page
        assert target.exists(), link_path
        assert not anchor or anchor in find_anchors(target), (link_path, anchor)


def test_the_readme_lists_every_page():
    text = PAGES[0].read_text()
    links = [f"({page.relative_to(REPOSITORY_ROOT)})" for page in PAGES[1:]]
    assert [link for link in links if link not in text] == []


def test_the_reference_lists_every_public_name():
    text = (REPOSITORY_ROOT / "docs/reference.md").read_text()
    documented_names = set(re.findall(r"`(?:ergonet_jobs\.)?(\w+)`", text))
    assert {*en.__all__, *ergonet_jobs.__all__} - documented_names == set()
