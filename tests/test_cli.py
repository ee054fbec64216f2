import contextlib
import json
import sys

import chainer
import pytest
from support import random, run_python, settings

import chainer_ub as ub
from chainer_ub import cli
from chainer_ub.cli import _tune
from chainer_ub.convolution.cpu.tiled import Winograd
from chainer_ub.tools import _tune_job

MODEL = """
import chainer, chainer.links as L
def make():
    return chainer.Sequential(L.Convolution2D(2, 4, 3), L.Convolution2D(4, 4, 3))
def number():
    return 3
"""
TUNE = "tune", "--model", "mine:make", "--image", "2x9x9", "--batch", "4", "--limit", "1 mb"


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)


@pytest.mark.parametrize("ranks", [None, 2])
def test_tune_fills_the_database(mine, ranks, database_path, timed):
    result = run_python("-m", "chainer_ub", *TUNE, ranks=ranks)
    assert result.stdout == f"Tuned 5 passes of mine:make into {database_path}\n"
    assert result.stderr.count("chainer_ub: tuning") == 5
    model = chainer.Sequential(*(ub.links.Convolution2D(None, 4, 3) for _ in "ab"))
    with settings(ub_workspace_limit="1MiB"):
        chainer.functions.sum(model(random(4, 2, 9, 9)) ** 2).backward()
    assert timed == []


def test_tune_shares_the_work_among_devices(mine, capfd):
    job = _tune_job.Job("mine:make", [4], (2, 9, 9), {})
    assert _tune_job.run(job, [-1, -1]).startswith("Tuned 5 passes")
    assert capfd.readouterr().err.count("chainer_ub: tuning") == 5
    with pytest.raises((ValueError, RuntimeError), match="no GPU 99"):
        _tune_job.run(job, [-1, 99])


@pytest.mark.parametrize(
    "typed", ["3x224x200", "3,224,200", "(3, 224, 200)", "3 X 224 X 200", "3×224×200"]
)
def test_images_as_people_type_them(typed):
    assert _tune._image(typed) == [3, 224, 200]


@pytest.mark.parametrize(
    ("typed", "devices"),
    [
        ("CPU", [-1]),
        ("-1", [-1]),
        ("gpu", [0]),
        ("cuda:1", [1]),
        ("0, 2", [0, 2]),
        ("@cupy:3", [3]),
    ],
)
def test_devices_as_people_type_them(typed, devices):
    assert _tune._devices(typed) == devices


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--model", "lenet", "no model 'lenet': give alexnet"),
        ("--model", "absent:make", "No module named 'absent'"),
        ("--model", "mine:number", "not a chainer.Link"),
        ("--image", "9x9", "channels, height and width"),
        ("--image", "2x2x2", "larger than the 2x2 input"),
        ("--image", "5x9x9", "does not take images of 5x9x9"),
        ("--batch", "0", "from 1 to 65536"),
        ("--limit", "lots", "such as 64MiB"),
        ("--limit", "1", "needs at least"),
        ("--policy", "best", "'undivided'"),
        ("--devices", "tpu", "GPU numbers"),
        ("--devices", "99", "no GPU 99"),
    ],
)
def test_nonsense_gets_a_line_that_names_the_cause(mine, capsys, option, value, cause):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(cli.main([*TUNE, option, value]))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("chainer-ub tune: error:") and cause in last


def findings(capsys, status):
    assert cli.main(["doctor", "--json"]) == status
    return {each["subject"]: each for each in json.loads(capsys.readouterr().out)}


def test_doctor(capsys):
    found = findings(capsys, 0)
    assert {found[name]["state"] for name in ("Chainer", "database", "CPU kernels", "MPI")} == {
        "ok"
    }
    assert (
        "depthwise, direct, fused layers, im2col, packed, pointwise, winograd, winograd4, winograd5"
        in found["CPU kernels"]["detail"]
    )
    assert {"GPUs", "cuDNN library", "NCCL"} < found.keys()


def test_doctor_notices_faults(capsys, monkeypatch, database_path):
    monkeypatch.setattr(Winograd, "open", lambda *_: contextlib.nullcontext(lambda x, y: None))
    database_path.parent.mkdir()
    database_path.write_text("not a database " * 99)
    found = findings(capsys, 1)
    assert (found["database"]["state"], found["CPU kernels"]["state"]) == ("failed", "failed")
    assert "winograd is off" in found["CPU kernels"]["detail"]
