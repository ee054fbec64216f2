import gzip
import json
import re

import numpy
import pytest
from sklearn.datasets import load_digits
from support import ROOT, run_python


def write_idx(path, array):
    header = bytes([0, 0, 8, array.ndim]) + numpy.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.astype(numpy.uint8).tobytes()))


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
