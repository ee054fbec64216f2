"""`chainer-ub run` and `chainer-ub data`."""

import chainer
import numpy
import pytest
from ranks import mpiexec
from support import run_python, write_idx

from chainer_ub import cli

UNCHANGED = """
import sys
import chainer, chainer.links as L, numpy
from chainermn import create_communicator, create_multi_node_optimizer
import beside
comm = create_communicator("pure_nccl", allreduce_grad_dtype="float16")
model = L.Classifier(chainer.Sequential(L.Convolution2D(1, 8, 3), L.Linear(8 * 36, 20)))
optimizer = create_multi_node_optimizer(chainer.optimizers.Adam(), comm).setup(model)
for _ in range(2):
    optimizer.update(model, numpy.random.rand(4, 1, 8, 8).astype("f"), numpy.zeros(4, "i"))
copies = comm.mpi_comm.allgather(model.predictor[1].W.array.tobytes())
assert len(set(copies)) == 1
if comm.rank == 0:
    print(__name__, sys.argv[1:], optimizer.t, round(comm.stats.raw_bytes / comm.stats.sent_bytes))
if comm.rank == 1 and "--fail" in sys.argv:
    sys.exit("rank 1 gives up")
comm.mpi_comm.Barrier()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "train.py").write_text(UNCHANGED)
    return str(tmp_path / "train.py")


def test_an_unchanged_script_gets_our_parts(script):
    ours = "-m", "chainer_ub", "run", "--communicator", "Adaptive", "--option", "min-size=0"
    run = mpiexec(2, *ours, script, "-e", "1", "--no-layers")
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("__main__ ['-e', '1', '--no-layers'] 2 ")
    assert int(run.stdout.split()[-1]) > 5 and "chainer_ub: tuning" in run.stderr


def test_an_unchanged_script_gets_kfac(script):
    run = mpiexec(2, "-m", "chainer_ub", "run", "--kfac", "--no-layers", script)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("DistributedKFAC takes the place of Adam") == 1
    assert run.stdout.startswith("__main__ [] 1 ")  # Its first update broadcasts.


def test_a_script_that_exits_on_one_rank_ends_the_job(script):
    run = mpiexec(2, "-m", "chainer_ub", "run", "--no-layers", script, "--fail", timeout=60)
    assert run.returncode and "rank 1 gives up" in run.stderr and "TIMED OUT" not in run.stdout
    assert "chainer_ub: tuning" not in run.stderr


def test_a_plain_script_needs_no_mpi(tmp_path):
    (tmp_path / "plain.py").write_text("import sys; print('mpi4py' in sys.modules)")
    assert run_python("-m", "chainer_ub", "run", tmp_path / "plain.py").stdout == "False\n"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.py"], "there is no script 'absent.py'"),
        (["--communicator", "int3", __file__], "unknown codec 'int3'"),
        (["--option", "proportion=8", __file__], "cannot take proportion"),
    ],
)
def test_run_refuses_in_one_line(arguments, message, capsys):
    assert cli.main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def idx_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(chainer.dataset.download, "_dataset_root", str(tmp_path / "root"))
    images = numpy.arange(5 * 784).reshape(5, 28, 28) % 251
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "train-labels-idx1-ubyte.gz", numpy.arange(5))
    write_idx(tmp_path / "t10k-images.idx3-ubyte", images[:2])
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", numpy.array([9, 8]))
    return tmp_path


def test_data_fills_the_cache_that_chainer_reads(idx_folder, capsys):
    arguments = ["data", "Fashion_MNIST", str(idx_folder)]
    assert cli.main(arguments) == 0
    train, test = chainer.datasets.get_fashion_mnist(scale=255)
    assert (len(train), test[1][1]) == (5, 8)
    numpy.testing.assert_allclose(train[1][0], numpy.arange(784, 2 * 784) % 251)
    assert cli.main(arguments) == 2 and "pass --force" in capsys.readouterr().err
    assert cli.main([*arguments, "--force"]) == 0


@pytest.mark.parametrize(
    "name, harm, message",
    [
        ("t10k-labels.idx1-ubyte", None, "has no file like t10k-labels"),
        ("t10k-labels.idx1-ubyte", lambda data: data[:-1], "holds 1 values, but its header says"),
        ("t10k-labels.idx1-ubyte", lambda data: b"<html>", "is not an idx file"),
        ("t10k-labels.idx1-ubyte", lambda data: data[:7] + b"\1\1", "a label for each"),
        ("train-images-idx3-ubyte.gz", lambda data: data[:40], "cannot read"),
    ],
)
def test_data_names_a_bad_file_and_writes_nothing(idx_folder, name, harm, message, capsys):
    path = idx_folder / name
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    assert cli.main(["data", "mnist", str(idx_folder)]) == 2
    assert message in capsys.readouterr().err and not list(idx_folder.rglob("*.npz"))
