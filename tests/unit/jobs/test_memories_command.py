"""``ergonet memories``, the patterns reader, and agreement between serial and parallel runs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ergonet as en
from ergonet_jobs.cli.memories import analyze_memories, summarize_results
from unit.jobs.test_command_line import ergonet  # noqa: F401  (a fixture)

YEAST_BASINS = [1764, 151, 109, 9, 7, 7, 1]
PATTERNS = [[1, -1, -1, 1], [-1, -1, 1, 1], [-1, -1, -1, -1]]


@pytest.fixture
def run_command(ergonet):  # noqa: F811
    return ergonet


@pytest.mark.parametrize(
    "text",
    [
        "+--+\n--++\n----\n",
        "\ufeff# three\r\n+ − − +\r\n\r\n- - + +\r\n- - - -",
        "1001\n0011\n0000\n",
        "1,-1,-1,1\n-1,-1,1,1\n-1,-1,-1,-1\n",
        "a;b;c;d\n1,0;0;0;1\n0;0;1;1\n0;0;0;0\n",
        ",0,1,2,3\n0,1,0,0,1\n1,0,0,1,1\n2,0,0,0,0\n",
        "My patterns\ncat +--+\ndog --++\nowl ----\n",
        "name,pattern\np1,1001\np2,0011\np3,0000\n",
        "1.0e+00 -1 -1 +1\n-1 -1 1 1\n-1 -1 -1 -1\n",
    ],
)
def test_patterns_are_read_in_common_text_formats(text, tmp_path):
    (tmp_path / "p.txt").write_text(text)
    assert en.read_patterns(tmp_path / "p.txt").tolist() == PATTERNS


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("+--+\n+-+\n", "line 2: the pattern has 3 units, but the first has 4"),
        ("+-x+\n+-++\n", "line 1, value 1"),
        ("x--+\n+-++\n", "line 1, value 1"),
        ("1,-1,1\n1,0,-1\n", "line 2, value 2: patterns are all ±1 or all 0/1"),
        ("1,,1\n1,0,1\n", "line 1, value 2: the cell is empty"),
        ("0,1,2\n", "no data"),
        ("1,0,1,0\n0,1,2,1\n", "line 2, value 3"),
        ("a,b,c\n-,-,-\n1,-1,1\n", "line 3: some patterns are signs"),
        ("a,b,c\n1,0,\n0,1,\n", "line 2: a cell is empty"),
    ],
)
def test_invalid_patterns_raise_with_their_location(text, expected_message, tmp_path):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(en.InputError, match=expected_message):
        en.read_patterns(tmp_path / "p.txt")


def test_named_columns_are_matched_to_the_units(run_command):
    Path("e.csv").write_text("source,target,weight\na,b,1\nb,c,1\n")
    Path("p.csv").write_text("c,a,b\n1,0,0\n")
    document = json.loads(run_command("memories e.csv --patterns p.csv --json")[1])
    assert document["patterns"][0]["state"] == "--+"
    with pytest.raises(en.InputError, match=r"'c', which the network lacks.* unit 'd'"):
        en.read_patterns("p.csv", ["a", "b", "d"])


def test_patterns_are_read_from_arrays(tmp_path):
    for array in (np.array(PATTERNS), np.array(PATTERNS) > 0):
        np.save(tmp_path / "p.npy", array)
        assert en.read_patterns(tmp_path / "p.npy").tolist() == PATTERNS
    np.save(tmp_path / "p.npy", np.ones((2, 2, 2)))
    with pytest.raises(en.InputError, match="one pattern per row"):
        en.read_patterns(tmp_path / "p.npy")


def test_yeast_basins_come_from_the_gallery_and_from_files(run_command):
    yeast = en.gallery.yeast()
    assert [entry.basin_size for entry in en.attractors(yeast)] == YEAST_BASINS
    names = yeast.names
    weights = yeast.weights
    edges = [f"{names[j]} {names[i]} {weights[i, j]:g}\n" for i, j in np.argwhere(weights)]
    Path("edges.txt").write_text("".join(edges))
    Path("nodes.txt").write_text("\n".join(f"{name} 0" for name in names))
    network = en.read_network("edges.txt", thresholds="nodes.txt", coding="01", tie="keep")
    assert [entry.basin_size for entry in en.attractors(network)] == YEAST_BASINS
    command_line = "memories edges.txt --thresholds nodes.txt --coding 01 --tie keep"
    largest = json.loads(run_command(command_line + " --json")[1])["attractors"]["largest"]
    assert [entry["basin_size"] for entry in largest] == YEAST_BASINS
    assert "00001000100 1 1764" in " ".join(run_command(command_line)[1].split())


def test_patterns_alone_define_a_hebbian_network_and_results_are_stored(run_command):
    Path("p.txt").write_text("-+----++-\n--++--++-\n-------+-\n")
    command_line = "memories --patterns p.txt --response logistic --beta 10 --epsilon 0.25"
    status, stdout, _ = run_command(command_line + " --json --out r.h5")
    document = json.loads(stdout)
    assert status == 0
    assert [round(entry["holding"], 3) for entry in document["patterns"]] == [0.752, 0.932, 0.752]
    counts = [
        document["held"][key] for key in ("stored", "reversed", "spurious", "outranking_stored")
    ]
    assert counts == [3, 3, 2, 2]
    assert document["ergodic"] is document["reversible"] is document["condition_six"] is True
    stored = summarize_results(en.load("r.h5"))
    assert stored | {"provenance": None} == document | {"provenance": None}
    assert "------++- 1 from pattern 1 * 0.99" in " ".join(run_command(command_line)[1].split())


def test_parts_that_are_too_large_are_omitted_with_their_error(run_command):
    np.save("p.npy", en.gallery.random_patterns(100, 2))
    status, stdout, _ = run_command("memories --patterns p.npy --beta 900 --out r.h5")
    assert status == 0
    assert "2 stored, 2 reversed, 0 spurious" in stdout and "at most 30 units" in stdout
    assert "e-" in stdout.split("reversed pattern 1")[1].splitlines()[0]  # far below 1e-308
    results = en.load("r.h5")
    assert set(results.provenance["refused"]) == {"attractors"}
    assert [entry.weight for entry in results.landscape.sets] == pytest.approx([0.25] * 4)
    assert run_command("memories --patterns p.npy --beta 0.1 --out r.h5")[0] == 0
    assert len(en.load("r.h5").memories.held) == 0


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("", "give a weights file"),
        ("w.csv --patterns p.txt", "the patterns have 3 units, but the network has 4"),
        ("w.csv --epsilon 1", "epsilon"),
        ("w.csv --probability 2", "probability"),
        ("w.csv --skip nothing", "skip takes"),
        ("--patterns p.txt --out p.txt", "overwrite an input"),
    ],
)
def test_invalid_input_prints_one_line(run_command, command_line, expected_message):
    Path("p.txt").write_text("+-+\n")
    status, stdout, stderr = run_command(f"memories {command_line}")
    assert (status, stdout, stderr.count("\n")) == (1, "", 1) and expected_message in stderr


def compute_summaries():
    ring = en.gallery.ring(7, directed=True).weights
    networks = [
        en.gallery.glass(31, beta=15, thresholds=0.01),
        en.Network(ring - ring.T, response="laplace", beta=2),
        en.Network(ring - ring.T),
        en.Network([[1]], response="sign"),
    ]
    summaries = [summarize_results(analyze_memories(network), 1000) for network in networks]
    with pytest.raises(en.TooLarge, match="more than 3 states"):
        en.almost_absorbing_states(networks[0], limit=3)
    distributions = [en.cosh_law(network).probabilities()[:9].tolist() for network in networks[1:3]]
    return json.loads(
        json.dumps([summaries, distributions]), parse_float=lambda text: f"{float(text):.7g}"
    )


@pytest.mark.parametrize("ranks", [2, 3])
def test_parallel_results_match_serial_results(launch, tmp_path, ranks):
    (tmp_path / "p.txt").write_text("+--+\n")
    code = (
        "import json, ergonet; from ergonet_jobs.cli import main; "
        "from unit.jobs.test_memories_command import compute_summaries; "
        "text = json.dumps(compute_summaries())\n"
        "if ergonet.ranks_of().rank == 0: print(text)\n"
        "main()"
    )
    arguments = ["memories", "--patterns", "p.txt", "--beta", "5", "--json", "--out", "r.h5"]
    process = launch(sys.executable, "-c", code, *arguments, ranks=ranks)
    assert process.returncode == 0, process.stderr
    summaries, document = map(json.loads, process.stdout.splitlines())
    assert summaries == compute_summaries() and summaries[0][0]["held"]["count"] > 3
    assert [entry["state"] for entry in document["held"]["surest"]] == ["-++-", "+--+"]
    assert en.load(tmp_path / "r.h5").memories.held.states == ["-++-", "+--+"]


def test_passage_times_and_transient_distribution_match_closed_forms(run_command, tmp_path):
    (tmp_path / "p.txt").write_text("+\n")
    command_line = (
        "memories --patterns p.txt --beta 20 --start pattern1 --target -pattern1 --steps 1"
    )
    status, stdout, _ = run_command(f"{command_line} --flips 0,1 --json --out r.h5 --plot r.svg")
    document = json.loads(stdout)
    expected_time = 1 + np.exp(40)
    assert status == 0 and "Metastable sets" in (tmp_path / "r.svg").read_text()
    assert document["journey"]["passage_time"] == pytest.approx(expected_time)
    flip_probability = document["journey"]["later"]["likeliest"][1]["probability"]
    assert flip_probability * expected_time == pytest.approx(1)
    lifetimes = [entry["lifetime"] for entry in document["landscape"]["sets"]]
    assert lifetimes == pytest.approx([expected_time] * 2)
    assert document["retrieval"] == {"flips": [0, 1], "chances": [[1, 0]]}
    stored = summarize_results(en.load("r.h5"))
    assert all(stored[part] == document[part] for part in ("journey", "landscape", "retrieval"))
    assert "2.353853e+17 steps" in run_command(command_line)[1]
    assert "3.881180e+868 steps" in run_command(command_line.replace("20", "1000"))[1]


def test_both_commands_list_the_classes_of_a_chain_that_is_not_ergodic(run_command, tmp_path):
    np.save(tmp_path / "swap.npy", [[0, 1], [1, 0]])
    status, stdout, _ = run_command(
        "memories swap.npy --response sign --start +-,++ --target=-- --json --out r.h5"
    )
    document = json.loads(stdout)
    classes = [(entry["period"], entry["chance"]) for entry in document["recurrence"]["classes"]]
    assert (status, classes) == (0, [(2, 0.5), (1, 0.5), (1, 0)])
    assert document["journey"]["passage_time"] is None and document["landscape"] is None
    assert summarize_results(en.load("r.h5"))["recurrence"] == document["recurrence"]
    status, stdout, stderr = run_command("solve swap.npy --response sign --json")
    assert (status, stderr) == (0, "")
    assert "not unique" in run_command("solve swap.npy --response sign")[1]
    assert json.loads(stdout)["stationary"] is None
    assert json.loads(stdout)["recurrence"]["count"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target ++++", "need a start"),
        ("--start +++ --steps 2", "has 3 units"),
        ("--start pattern1", "no pattern 1"),
        ("--start up", "names no state"),
        ("--flips 1", "need patterns"),
        ("--flips 1.5", "comma-separated integers"),
        ("--start ++++ --target +--- --avoid within1of+-+-", "share a state"),
    ],
)
def test_invalid_passage_options_are_reported(run_command, options, message):
    status, stdout, stderr = run_command(f"memories w.csv {options}")
    assert (status, stdout) == (1, "") and message in stderr
