"""`chainer-ub run`."""

import importlib
import json
import os
import re
import sys
import types
from pathlib import Path

import chainer
import chainermn
import pytest
from chainermn import nccl
from ranks import mpiexec
from support import run_python

from chainer_ub import cli, codecs, compat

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
    assert run.stdout.startswith("__main__ ['-e', '1', '--no-layers'] 1 ")  # One only broadcasts.
    assert int(run.stdout.split()[-1]) > 5 and "chainer_ub: tuning" in run.stderr
    layers, exchange, update = run.stderr.splitlines()[-3:]
    assert re.fullmatch("chainer_ub: layers: ours, .* and 2 planned convolution passes", layers)
    assert re.match(r"chainer_ub: exchange: adaptive.* on 2 ranks; .* in place of 2\d", exchange)
    assert update == "chainer_ub: update: Adam" and run.stderr.count(update) == 1


def test_an_unchanged_script_gets_kfac(script):
    (timeline := Path(script).with_name("timeline.json")).write_text("an earlier run's")
    flags = "--kfac", "--no-layers", "--timeline", timeline
    run = mpiexec(2, "-m", "chainer_ub", "run", *flags, script)
    assert run.returncode == 0, run.stderr
    assert run.stderr.endswith("update: DistributedKFAC, Adam\n")
    assert run.stderr.count("Exchange: auto") == run.stderr.count("In a step this rank sent") == 1
    assert run.stderr.count("Steps taken: 1.") == run.stderr.count("K-FAC's factors") == 1
    names = {(e["pid"], e["args"].get("name", e["name"])) for e in json.loads(timeline.read_text())}
    assert {(n + 1, name) for n in (0, 1) for name in (f"rank {n}", "exchange", "step")} < names
    assert run.stderr.count("DistributedKFAC takes the place of Adam") == 1
    assert run.stdout.startswith("__main__ [] 1 ")  # Its first update broadcasts.


def test_a_script_that_exits_on_one_rank_ends_the_job(script):
    run = mpiexec(2, "-m", "chainer_ub", "run", "--no-layers", script, "--fail", timeout=60)
    assert run.returncode and "rank 1 gives up" in run.stderr and "TIMED OUT" not in run.stderr
    assert "chainer_ub: tuning" not in run.stderr


def test_a_module_runs_as_under_python_and_needs_no_mpi(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("import sys")
    (tmp_path / "mine/train.py").write_text(
        "from . import sys; print(__name__, *sys.argv, 'mpi4py' in sys.modules)"
    )
    main = "import sys, chainer_ub.cli; del sys.path[0]; sys.exit(chainer_ub.cli.main())"
    run = run_python("-c", main, "run", "-m", "mine.train", "-m", "--profile", cwd=tmp_path)
    assert run.stdout == f"__main__ {tmp_path}/mine/train.py -m --profile False\n"
    assert len(run.stderr.splitlines()) == 3 and "exchange: none" in run.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.py"], "there is no script 'absent.py'"),
        (["-m", "absent.train"], "there is no module 'absent.train'"),
        (["-m", __file__], "is a script: leave out -m"),
        (["--no-layers", "--timeline", f"{__file__}/a", __file__], "Not a directory"),
        (["--communicator", "int3", __file__], "unknown codec 'int3'"),
        (["--communicator", "", __file__], "unknown codec ''"),
        (["--option", "proportion=8", __file__], "cannot take proportion"),
        (["--option", "look_ahead=maybe", __file__], "expected true or false"),
        (["--option", "warmup_steps=-1", __file__], "a whole number"),
        (["--option", "adagrad=1", "--option", "look_ahead=1", __file__], "must be off"),
        (["--kfac", "--option", "double_buffering=1", __file__], "that --kfac replaces"),
        (["--kfac-option", "damping=-1", __file__], "damping is '-1'"),
        (["--option", "damping=1", __file__], "give it with --kfac-option"),
        (["--kfac-option", "flush=2", __file__], "K-FAC has no option flush"),
        (["--communicator", "naive", "--option", "flush=2", __file__], "cannot take flush"),
        (["--communicator", "pure_nccl", __file__], "needs NCCL and a GPU"),
        (["--communicator", "int4", "--option", "name=x", __file__], "name"),
        (["--option", "per_parameter=*/W:int3", __file__], "unknown codec 'int3'"),
        (["--option", "per_parameter=*/W", __file__], "such as */embed/W:int8"),
        (["--option", "per_parameter=*/W,*/b:int8", __file__], "but found '*/W,"),
        (["--option", "per_parameter=*/W:int8(size=2)", __file__], "it takes"),
        (["--option", "per_parameter={'a': print('run')}", __file__], "expected NAME=VALUE"),
    ],
)
def test_run_refuses_in_one_line(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(nccl, "_available", False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(compat, "when_imported", lambda name, call: None)
    assert cli.main(["run", *arguments]) == 2
    out, err = capsys.readouterr()
    assert message in err and err.count("\n") == 1 and not out


@pytest.fixture
def run_here(tmp_path, monkeypatch):
    """Runs a script in this process, and returns the communicator and optimizer that it made."""

    def run(*flags, asks="'naive'", wraps=""):
        (tmp_path / "made.py").write_text(
            "import chainer, chainermn\n"
            f"comm = chainermn.create_communicator({asks})\n"
            "sgd = chainer.optimizers.SGD()\n"
            f"chainermn.made = comm, chainermn.create_multi_node_optimizer(sgd, comm, {wraps})"
        )
        assert cli.main(["run", "--no-layers", *flags, str(tmp_path / "made.py")]) == 0
        return vars(chainermn).pop("made")

    for module in chainermn, chainermn.communicators, chainermn.optimizers:
        for name in vars(module).keys() & {"create_communicator", "create_multi_node_optimizer"}:
            monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(
        compat, "when_imported", lambda name, call: call(importlib.import_module(name))
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    return run


@pytest.mark.parametrize(
    "typed",
    [
        ["{'*/embed/W': 'int8', '*/l[1,2]/b': 'exact'}"],
        ['{"*/embed/W":"int8","*/l[1,2]/b":"exact",}'],
        ["\"{'*/embed/W': 'int8', '*/l[1,2]/b': 'exact'}\""],
        ["{\u2018*/embed/W\u2019: \u2018int8\u2019,\n \u201c*/l[1,2]/b\u201d: exact}"],
        ["{*/embed/W: int8, */l[1,2]/b: exact}"],
        ["'*/embed/W': 'int8', '*/l[1,2]/b': 'exact'"],
        ["*/embed/W=Int8; */l[1,2]/b = exact"],
        ["*/embed/W:8-bit */l[1,2]/b:exact"],
        ["*/embed/W:int8", "*/l[1,2]/b:exact"],
    ],
    ids=ascii,
)
def test_per_parameter_as_people_type_it(run_here, typed):
    comm, _ = run_here(*(f"--option=per-parameter={each}" for each in typed))
    found = [(pattern, codec.name) for pattern, codec in comm._options.per_parameter]
    assert found == [("*/embed/W", "int8"), ("*/l[1,2]/b", "exact")]


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("adaptive", ["proportion=16", "golombRice=yes"], {"proportion": 16, "golomb_rice": True}),
        ("threshold", ["threshold=None", "RMS multiple = 2"], {"rms_multiple": 2}),
        ("threshold", ["threshold='1e-3'"], {"threshold": 0.001}),
        ("inceptionn", ["error-bound=2**-8"], {"error_bound": 2**-8}),
        ("int4", ["error_feedback=False"], {"error_feedback": False}),
    ],
)
def test_the_codecs_options(run_here, name, typed, meant):
    inside = f"per_parameter=*/W:{name}({', '.join(typed)})"
    comm, _ = run_here("--communicator", name, *(f"--option={each}" for each in [*typed, inside]))
    for codec in comm._options.codec, comm._options.per_parameter[0][1]:
        assert vars(codec) == vars(codecs.get(name, **meant)) != vars(codecs.get(name))


def test_the_optimizers_options_win_over_the_scripts(run_here):
    typed = [
        "double_buffering=on",
        "zero-fill=no",
        "lookAhead=False",
        "overlap=0",
        "warmup_steps=5",
    ]
    flags = (f"--option={each}" for each in typed)
    _, optimizer = run_here("--communicator=onebit", *flags, wraps="zero_fill=True")
    assert tuple(optimizer._coordinator.settings) == (True, False, False, False, 5)


def test_kfacs_options(run_here):
    typed = "lr=0.2", "max_norm=None", "solver=Eigen", "warmupSteps=7", "overlap=off"
    comm, optimizer = run_here("--option=flush=3", *(f"--kfac-option={each}" for each in typed))
    kfac = optimizer._stand_in.kfac
    assert (kfac.lr, kfac.max_norm, kfac._chosen.overlap, comm._options.flush) == (
        0.2,
        None,
        False,
        3,
    )
    assert (kfac._options.solver, kfac._options.warmup_steps) == ("eigen", 7)
    assert type(kfac)(comm).lr != 0.2


@pytest.mark.parametrize(
    ("asks", "flags", "gpus", "has_nccl", "is_kept"),
    [
        ("'pure_nccl', allreduce_grad_dtype='float16'", [], 1, True, True),
        ("communicator_name='pure_nccl', allreduce_grad_dtype='float16'", [], 1, True, True),
        ("allreduce_grad_dtype='float16'", [], 1, True, True),
        ("allreduce_grad_dtype='float16'", ["--communicator=PureNCCL"], 1, True, True),
        ("", [], 0, True, False),
        ("", [], 1, False, False),
        ("", ["--communicator=auto"], 1, True, False),
        ("", ["--option=exchange=ring"], 1, True, False),
        ("'flat'", [], 1, True, False),
    ],
)
def test_pure_nccl_stays_where_it_can_run(
    run_here, monkeypatch, capsys, asks, flags, gpus, has_nccl, is_kept
):
    """NCCL and the GPU are only claimed: ChainerMN's communicator needs neither to be made."""
    runtime = types.SimpleNamespace(getDeviceCount=lambda: gpus)
    cupy = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
    monkeypatch.setattr(chainer.backends.cuda, "cupy", cupy)
    monkeypatch.setattr(nccl, "_available", has_nccl)
    for name in "get_version", "get_build_version":
        monkeypatch.setattr(nccl, name, lambda: 22800, raising=False)
    comm, optimizer = run_here(*flags, asks=asks)
    homes = {type(each).__module__.partition(".")[0] for each in (comm, optimizer)}
    assert homes == {"chainermn" if is_kept else "chainer_ub"}
    assert ("the communicator is 'pure_nccl'" in capsys.readouterr().err) == is_kept
    assert not is_kept or comm.get_config("allreduce_grad_dtype") == "float16"


# Each case is a fork, made before MPI starts, so that one launch serves all.
COPIES = """
import os, pathlib, sys
import chainer, numpy
from chainer_ub import cli

for script in sorted(pathlib.Path(sys.argv[1]).glob("*.py")):
    if not os.fork():
        os.chdir(script.parent)
        flags = script.with_suffix(".flags").read_text().split()
        print(script.stem, cli.main(["run", *flags, str(script)]), flush=True)
        os._exit(0)
    os.wait()
"""
SET_UP = """
import chainer, numpy, pathlib
model = chainer.links.Classifier(chainer.links.Linear(2, 2))
optimizer, batch = chainer.optimizers.SGD().setup(model), (numpy.eye(2, dtype="f"), numpy.arange(2))
"""
UPDATE = """
try:
    optimizer.update(model, *batch)
except Exception:
    pass
pathlib.Path(__file__).with_suffix(".out").touch()
"""
TRAINER = """
batches = chainer.iterators.SerialIterator(chainer.datasets.TupleDataset(*batch), 2)
updater = chainer.training.StandardUpdater(batches, optimizer)
chainer.training.Trainer(updater, (1, "epoch"), __file__[:-2] + "out").run()
"""


def test_copies_that_never_use_mpi_stop_before_they_write(tmp_path):
    cases = {
        "update": ("", UPDATE),
        "trainer": ("", TRAINER),
        "kfac": ("--kfac", UPDATE),
        "option": ("--communicator int8", UPDATE),
        "idle_import": ("", "import chainermn" + TRAINER),
        "no_training": ("", "model(*batch).backward()"),
    }
    for name, (flags, text) in cases.items():
        (tmp_path / f"{name}.py").write_text(SET_UP + text)
        (tmp_path / f"{name}.flags").write_text(flags)
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    run = run_python("-c", COPIES, tmp_path, env={**os.environ, **step})
    statuses = dict(map(str.split, run.stdout.splitlines()))
    assert statuses == {**dict.fromkeys(cases, "1"), "no_training": "0"}
    assert run.stderr.count("without having used MPI") == 5 and "Traceback" not in run.stderr
    assert not list(tmp_path.glob("*.out"))


@pytest.mark.parametrize(
    ("use", "stops"),
    [
        ("", True),
        ("import chainermn\ndef meet():\n    from mpi4py import MPI\nmeet()", False),
        ("import importlib; importlib.import_module('mpi4py.MPI')", False),
        ("import chainer_ub as ub; ub.create_communicator('naive')", False),
        ("import chainer_ub as ub; ub.collectives.Allreduce('int8')", False),
    ],
    ids=["nothing", "mpi4py", "importlib", "communicator", "allreduce"],
)
def test_any_use_of_mpi_lets_a_script_train(tmp_path, use, stops):
    (script := tmp_path / "train.py").write_text(SET_UP + use + TRAINER)
    run = mpiexec(2, "-m", "chainer_ub", "run", "--no-layers", script, timeout=60)
    assert ("without having used MPI" in run.stderr) == bool(run.returncode) == stops, run.stderr
    assert (tmp_path / "train.out").exists() != stops
