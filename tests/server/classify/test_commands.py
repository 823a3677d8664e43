import csv
import io
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from flcs_server.classify.protocol import PAPER, Experiment
from flcs_server.cli import app
from flcs_shared.errors import FlcsError
from support.examples import LEAVES, leaf, leaves, write_leaves
from support.services import run

DATA = os.environ.get("FLCS_TEST_DATA")
PLAIN = ("--features", "pixels", "--method", "linear-svm")


def classify(*arguments):
    result = CliRunner().invoke(app, ["classify", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("classify")
    write_leaves(home / "known", each=4)
    np.savez(home / "set.npz", images=leaves(1)[0], labels=list(LEAVES))
    classify("fit", home / "known", "--out", home / "leaves.npz", "--features", "pixels", "--method", "src")
    return home


def test_predict_writes_a_csv_that_fit_reads_back(home, tmp_path):
    truth = write_leaves(tmp_path, each=3, seed=1)
    (tmp_path / "healthy/0.png").rename(tmp_path / "=A1.png")
    classify("predict", home / "leaves.npz", tmp_path, "--out", tmp_path / "labels.csv", "--detail")
    table = rows((tmp_path / "labels.csv").read_text())
    assert [row["label"] for row in table] == list(truth.values())
    assert table[0]["file"] == "'=A1.png"
    assert table[0]["confidence"] == table[0]["chance healthy"]
    assert float(table[0]["residual healthy"]) < float(table[0]["residual rusty"])
    summary = json.loads(
        classify("fit", tmp_path / "labels.csv", "--out", tmp_path / "c.npz", *PLAIN, "--json")
    )
    assert summary["classes"] == list(LEAVES) and summary["accuracy"] == 1


def test_evaluate_takes_an_npz_and_reports_each_split(tmp_path):
    images, labels = leaves()
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    options = ("evaluate", tmp_path / "set.npz", *PLAIN, "--per-class", 2, "--splits", 2)
    summary = json.loads(classify(*options, "--json"))
    assert summary["accuracy"] == 1 and summary["confusion"]["rusty"] == {"rusty": 8}
    assert [(split["train"], split["test"]) for split in summary["splits"]] == [(6, 12)] * 2
    assert "Accuracy: 100.0%" in classify(*options)


def test_evaluate_counts_a_fitted_classifiers_mistakes(home, tmp_path):
    write_leaves(tmp_path, each=2, seed=1)
    (tmp_path / "healthy/0.png").rename(tmp_path / "rusty/0.png")
    summary = json.loads(classify("evaluate", tmp_path, "--classifier", home / "leaves.npz", "--json"))
    assert summary["accuracy"] == 5 / 6 and summary["confusion"]["rusty"] == {"healthy": 1, "rusty": 2}


def test_evaluate_never_tests_on_a_picture_that_was_fitted_on(home, tmp_path):
    with pytest.raises(FlcsError, match="fitted on every picture"):
        classify("evaluate", home / "known", "--classifier", home / "leaves.npz")
    shutil.copytree(home / "known", tmp_path, dirs_exist_ok=True)
    Image.fromarray(leaves(1, seed=9)[0][0]).save(tmp_path / "rusty/healthy after all.png")
    summary = json.loads(classify("evaluate", tmp_path, "--classifier", home / "leaves.npz", "--json"))
    assert summary["confusion"] == {"rusty": {"healthy": 1}}
    for copy in range(6):
        shutil.copy(tmp_path / "yellow/8.png", tmp_path / f"yellow/8 ({copy}).png")
    summary = json.loads(classify("evaluate", tmp_path, *PLAIN, "--json"))
    assert sum(summary["confusion"].get("yellow", {}).values()) <= 3


def test_a_sequence_outvotes_one_odd_frame(home, tmp_path):
    rng = np.random.default_rng(0)
    for hour, name in enumerate(["healthy"] * 3 + ["yellow"] + ["healthy"] * 3):
        Image.fromarray(leaf(LEAVES[name], rng)).save(tmp_path / f"{hour * 3 % 7}_20270501T10{hour}000Z.png")
    (tmp_path / "4_20270501T106000Z.png").unlink()
    alone, joined = (
        {row["label"] for row in rows(classify("predict", home / "leaves.npz", tmp_path, *flag))}
        for flag in ((), ("--sequence",))
    )
    assert (alone, joined) == ({"healthy", "yellow"}, {"healthy"})


@pytest.mark.slow
def test_packets_are_labelled_without_reconstruction(home, tmp_path):
    truth = write_leaves(tmp_path / "new", each=2, seed=1)
    sent = run("edge", "encode", tmp_path / "new", "--out", tmp_path / "sent")
    assert sent.returncode == 0, sent.stderr
    classify("fit", home / "known", "--out", tmp_path / "c.npz", "--features", "measurements", *PLAIN[2:])
    table = rows(classify("predict", tmp_path / "c.npz", tmp_path / "sent", "--packets"))
    assert [row["label"] for row in table] == list(truth.values())
    with pytest.raises(FlcsError, match="--features measurements"):
        classify("predict", home / "leaves.npz", tmp_path / "sent", "--packets")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit known --out set.npz", "is not a classifier"),
        ("fit known --out c.npz --method best", "linear-svm"),
        ("fit known --out c.npz --features pixels --backbone x", "different features"),
        ("fit nowhere --out c.npz", "There is no nowhere"),
        ("evaluate known --train 50", "between 0 and 1"),
        ("evaluate known --classifier leaves.npz --method src", "already fitted"),
        ("predict known/rusty/4.png known", "not a classifier"),
        ("predict leaves.npz known --unknown 5", "0 to 0.5"),
        ("predict leaves.npz known --out leaves.npz", "is an input"),
        ("protocol known --out plots --method best", "linear-svm"),
    ],
)
def test_mistakes_are_named(home, monkeypatch, arguments, cause):
    monkeypatch.chdir(home)
    with pytest.raises(FlcsError, match=cause):
        classify(*arguments.split())


@pytest.mark.slow
def test_with_no_network_the_default_goes_on_and_says_so(home, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        result = run("server", "classify", "evaluate", home / "known", "--json", **hub)
    summary = json.loads(result.stdout)
    assert summary["accuracy"] > 0.8 and "dinov2" not in summary["splits"][0]["features"]
    assert "Going on without a backbone" in result.stderr and "Retrying" not in result.stderr
    assert "give --backbone a folder" in result.stderr


@pytest.mark.slow
def test_the_protocol_writes_its_runs_and_plots(tmp_path):
    images, labels = leaves(8)
    np.savez(tmp_path / "leaves.npz", images=images, labels=labels)
    printed = classify("protocol", tmp_path, "--out", tmp_path / "out", "--splits", 2, "--train", 0.5)
    runs = json.loads((tmp_path / "out/leaves.json").read_text())
    assert len(runs) == 14 and min(run["accuracy"] for run in runs) > 0.7
    assert all(run["method"] in printed for run in runs)
    for kind in ("accuracy", "convergence", "codes"):
        with Image.open(tmp_path / f"out/leaves-{kind}.png") as plot:
            assert np.asarray(plot).std() > 5


@pytest.mark.skipif(not DATA or not Path(DATA, "classify/orl.npz").exists(), reason="needs FLCS_TEST_DATA")
def test_the_papers_method_on_faces():
    runs = Experiment("orl", Path(DATA, "classify/orl.npz")).runs([0.5], 5, [PAPER])
    assert np.mean([run.accuracy for run in runs]) >= 0.91
