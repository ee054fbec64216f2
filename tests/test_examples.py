import json
import re

import numpy
import pytest
from ranks import mpiexec
from sklearn.datasets import load_digits
from support import ROOT, run_python, write_idx


def test_the_trainer_example_learns_and_follows_stock(tmp_path):
    """On scikit-learn's digits, written as idx files."""
    digits = load_digits()
    for part, rows in {"train": slice(1500), "t10k": slice(1500, None)}.items():
        write_idx(tmp_path / f"{part}-images-idx3-ubyte.gz", digits.images[rows] * 15)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", digits.target[rows])

    def log(name, *flags):
        script = ROOT / "examples/train_fashion_mnist.py"
        run = run_python(script, "--data", tmp_path, "-e", "3", "-o", tmp_path / name, *flags)
        assert ("chainer_ub: tuning predictor/conv1" in run.stderr) == (name == "ours")
        return json.loads((tmp_path / name / "epochs.json").read_text())

    ours, stock = log("ours"), log("stock", "--stock")
    assert ours[0]["main/loss"] == pytest.approx(stock[0]["main/loss"], rel=0.01)
    assert ours[-1]["main/loss"] == pytest.approx(stock[-1]["main/loss"], rel=0.1)
    assert ours[-1]["validation/main/accuracy"] > 0.8


def test_the_demo_prints_both_sides():
    output = run_python(ROOT / "examples/demo.py", "--epochs", "1").stdout
    rows = re.findall(r"^(?:stock Chainer|chainer_ub) +(\S+) +(\S+) +(\S+) +(\S+)%$", output, re.M)
    (_, stock_peak, stock_loss, _), (_, peak, loss, accuracy) = numpy.array(rows, float)
    assert loss == pytest.approx(stock_loss, rel=0.02)
    assert accuracy > 85
    assert peak < stock_peak


def test_the_exchange_alone_learns():
    run = mpiexec(2, ROOT / "examples/allreduce_alone.py", "--codec", "onebit")
    accuracy, ratio = re.fullmatch(r"test accuracy (\S+)%, (\S+) times.*\n", run.stdout).groups()
    assert float(accuracy) > 85 and float(ratio) > 20


def test_the_multi_node_example_learns_and_resumes(tmp_path):
    digits, cache = load_digits(), tmp_path / "pfnet/chainer/fashion-mnist"
    images = numpy.pad(digits.images.repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2))) * 15
    cache.mkdir(parents=True)
    for part, rows in {"train": slice(384), "test": slice(384, 512)}.items():
        numpy.savez(cache / part, x=images[rows].reshape(-1, 784), y=digits.target[rows])
    for epochs in "1", "2":
        arguments = ROOT / "examples/train_multi_node.py", "-b", "16", "-e", epochs, "-o", tmp_path
        run = mpiexec(2, *arguments, CHAINER_DATASET_ROOT=str(tmp_path))
        assert run.returncode == 0, run.stderr
    first, second = json.loads((tmp_path / "log").read_text())
    assert second["main/loss"] < first["main/loss"] and second["comm/ratio"] > 5
    assert second["iteration"] == 24 and second["elapsed_time"] > first["elapsed_time"]
