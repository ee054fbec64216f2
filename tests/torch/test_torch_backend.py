import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same_on_all_ranks, everyones, mean_of, on_gloo
from torch_models import loss_of, mlp, saved, train, wrapped

import chainer_ub.torch as ubt
from chainer_ub import codecs
from chainer_ub.collectives import Allreduce
from chainer_ub.collectives.backends import torch as backend

ROOT = Path(__file__).parents[2]


@on_gloo(1, 3)
def test_every_codec_and_route_loses_nothing_and_gives_all_ranks_the_same():
    torch.manual_seed(dist.get_rank())
    for number, name in enumerate(codecs.names()):
        route = {"exchange": ("pairwise", "ring", "hierarchical")[number % 3], "ranks_per_host": 2}
        backend._FEW_RANKS = (
            16 if number % 2 else 0
        )  # Both ways to gather; the last is the default.
        allreduce = Allreduce(name, bucket_size="8k", error_feedback=True, **route)
        given, total = [torch.randn(37, 131), torch.randn(2), torch.randn(0), torch.randn(())], 0
        for flush in False, False, True:
            means = [each.clone() for each in given]
            allreduce.mean(means, flush)
            assert_same_on_all_ranks(means)
            total += torch.cat([each.view(-1) for each in means]).double()
        expected = 3 * mean_of(torch.cat([each.view(-1) for each in given]))
        torch.testing.assert_close(total, expected, rtol=0, atol=1e-5)
        if dist.get_world_size() > 1 and name not in ("exact", "inceptionn"):
            assert allreduce.stats.ratio > 1.02, name
    assert not {"mpi4py", "chainer", "chainermn"} & sys.modules.keys()


@on_gloo(2)
def test_tensors_of_any_float_type_and_layout():
    torch.manual_seed(dist.get_rank())
    tensors = [
        torch.randn(70, 80).to(kind).T for kind in (torch.bfloat16, torch.half, torch.double)
    ]
    tensors.append(torch.randn(5, requires_grad=True))
    expected = [mean_of(each).to(each.dtype) for each in tensors]
    Allreduce("exact", dist.group.WORLD).mean(tensors)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="disagree on the bfloat16 arrays"):
        Allreduce("exact").mean(
            [torch.ones(2, dtype=[torch.bfloat16, torch.float][dist.get_rank()])]
        )


@on_gloo(2)
def test_the_first_releases_state_goes_on_and_torch_loads_ours():
    stored = json.loads((ROOT / "tests/collectives/stored-v1/allreduce.json").read_text())
    for codec, case in stored.items():
        state = case["states"][dist.get_rank()]
        for kind in "residuals", "squares":
            state[kind] = {key: numpy.array(values, "f") for key, values in state[kind].items()}
        first, second = (Allreduce(codec, min_size=8, **case["options"]) for _ in range(2))
        first.load_state_dict(state)
        second.load_state_dict(saved(first.state_dict()))
        x = torch.tensor(numpy.random.RandomState(4 + dist.get_rank()).randn(2, 8)).float()
        second.mean({"l/W": x}, flush=True)
        assert x.tolist() == case["next"]


@on_gloo(3)
def test_a_subgroup():
    ends, x = dist.new_group([0, 2]), torch.full((3,), float(dist.get_rank()))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="rank 1 is no member"):
            Allreduce("int4", process_group=ends)
    else:
        Allreduce("int4", process_group=ends).mean([x])
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="process_group must be"):
        Allreduce("int4", process_group="world")


@on_gloo(3)
def test_a_late_rank_is_named():
    os.environ["CHAINER_UB_PATIENCE"] = "0.1"
    group = dist.new_group()
    allreduce = Allreduce("exact", group)
    del os.environ["CHAINER_UB_PATIENCE"]
    store = group.get_group_store()
    with contextlib.redirect_stderr(report := io.StringIO()):
        if dist.get_rank() == 2:
            store.wait(["reported"])

        def write(text):
            io.StringIO.write(report, text)
            if "to call mean" in text and "for rank 2" in text and "answer" not in text:
                store.set("reported", "")

        report.write = write
        allreduce.mean([torch.ones(3)])
    assert any("to call mean, for rank 2 on" in each for each in everyones(report.getvalue()))
    allreduce._reducer.group.roll.close()


@pytest.mark.parametrize("face", ["hook", "optimizer", "messages"])
@on_gloo(3, alone=True)
def test_a_rank_that_dies_makes_the_others_raise(face):
    model = mlp()
    if face == "hook":
        optimizer = torch.optim.SGD(model.parameters())
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(ubt.QuantizationState(), ubt.quantization_hook)
    else:
        optimizer = wrapped(model)
    train(model, optimizer, range(2))
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(0.05)  # The others have left the barrier.
        if face != "messages":
            os._exit(1)
        codecs.get("onebit").__class__._decode_into = lambda *_: os._exit(1)
    with pytest.raises(RuntimeError, match="another rank has exited"):
        loss_of(model, 2).backward()
        optimizer.step()
    saved(optimizer.state_dict())  # The script lives on, and can save its work.


def test_the_example_learns_under_torchrun():
    launch = sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = *launch, *meeting, ROOT / "examples/train_torch.py", "--steps", "30"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert run.returncode == 0 and "chainer_ub:" not in run.stderr, run.stderr
    words = run.stdout.split()
    assert float(words[words.index("loss") + 1].strip(",")) < 3
    assert float(words[words.index("times") - 1]) > 5
