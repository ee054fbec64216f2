"""The PyTorch face on real GPUs, against its own results on the CPU. No stand-in serves here."""

import importlib.util
import sys
from pathlib import Path

import pytest

# Without PyTorch, importing it would find the folder tests/torch.
if not getattr(importlib.util.find_spec("torch"), "origin", None):
    pytest.skip("needs the torch extra", allow_module_level=True)
sys.path.append(str(Path(__file__).parents[1] / "torch"))

import torch
import torch.distributed as dist
from gloo_ranks import assert_same_on_all_ranks, mean_of, on_gloo
from torch_models import Mixed, assert_close, loss_of, mlp, saved, train, wrapped

import chainer_ub.torch as ubt
from chainer_ub.collectives import Allreduce

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def own_gpu():
    """With two GPUs the messages go by NCCL, and with one through the host."""
    torch.cuda.set_device(index := dist.get_rank() % torch.cuda.device_count())
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    return torch.device("cuda", index)


@on_gloo(2)
def test_an_allreduce_on_another_stream_than_the_default():
    torch.manual_seed(dist.get_rank())
    values, gpu = [torch.randn(300, 500), torch.randn(70, 80).bfloat16().T], own_gpu()
    expected = [mean_of(each).to(each.dtype) for each in values]
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [each.to(gpu) for each in values]
        torch.cuda._sleep(10**8)  # An exchange that does not wait for this stream comes too early.
        tensors = [each.clone() for each in tensors]
        Allreduce("exact").mean(tensors)
        torch.testing.assert_close([each.cpu() for each in tensors], expected)


@on_gloo(2)
def test_the_hook():
    def run(device):
        model = torch.nn.parallel.DistributedDataParallel(mlp().to(device), bucket_cap_mb=0.01)
        model.register_comm_hook(state := ubt.QuantizationState("int8"), ubt.quantization_hook)
        train(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), range(4))
        assert_same_on_all_ranks(model.parameters())
        assert state.stats.ratio > 3
        return model.module.cpu()

    assert_close(run(own_gpu()), run("cpu"), 2e-4)


@on_gloo(2)
def test_the_optimizer_follows_the_cpu_and_resumes():
    def run(device, codec, **options):
        model = Mixed(dist.get_rank()).to(device)
        optimizer = wrapped(model, codec, max_grad_norm=1, **options)
        train(model, optimizer, range(4))
        assert_same_on_all_ranks(model.state_dict().values())
        return model, optimizer

    gpu, linear = own_gpu(), {"kind": torch.optim.SGD, "look_ahead": True}
    assert_close(run(gpu, "exact", **linear)[0].cpu(), run("cpu", "exact", **linear)[0], 1e-5)
    (model, optimizer), (resumed, again) = (run(gpu, "onebit", lr=lr) for lr in (0.01, 0.02))
    resumed.load_state_dict(saved(model.state_dict()))
    again.load_state_dict(saved(optimizer.state_dict()))
    train(model, optimizer, range(4, 7))
    train(resumed, again, range(4, 7))
    assert_close(resumed, model, 0)
    assert optimizer.state_dict()["chainer_ub"]["updates"]["weights"]


@on_gloo(min(2, max(1, torch.cuda.device_count())), backend="nccl")
def test_a_grad_scaler_in_a_process_group_of_nccl():
    model, scaler = mlp().to(own_gpu()), torch.amp.GradScaler("cuda", 2.0**10)
    optimizer, before = wrapped(model), loss_of(model, 0).item()
    for step in range(9):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(model, 0) * (1e38 if step == 2 and dist.get_rank() == 0 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**9 and loss_of(model.eval(), 0).item() < 0.9 * before
    assert_same_on_all_ranks(model.parameters())
