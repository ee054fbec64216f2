import contextlib
import copy
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same_on_all_ranks, mean_of, on_gloo
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_models import Mixed, assert_close, loss_of, mlp, saved, train

import chainer_ub.torch as ubt


def hooked(local, codec="int4", ddp={}, **options):  # noqa: B006
    model, state = DDP(local, bucket_cap_mb=0.01, **ddp), ubt.QuantizationState(codec, **options)
    model.register_comm_hook(state, ubt.quantization_hook)
    return model, state


@on_gloo(3)
def test_it_follows_ddp_through_no_sync_unused_parameters_and_join():
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)
        with model.join():
            for step in range(4 + dist.get_rank()):
                optimizer.zero_grad()
                for part in range(2):
                    used = step != 2 and (step + dist.get_rank()) % 2 == 0
                    with contextlib.nullcontext() if part else model.no_sync():
                        loss_of(model, 2 * step + part, optional=used).backward()
                optimizer.step()
        assert_same_on_all_ranks(model.parameters())
        return model

    unused = {"find_unused_parameters": True}
    expected = run(DDP(Mixed(), **unused))
    for codec, view, tolerance in ("exact", False, 2e-6), ("int8", True, 3e-4):
        model, state = hooked(Mixed(), codec, {**unused, "gradient_as_bucket_view": view})
        assert_close(run(model), expected, tolerance)
    assert state.stats.ratio > 1.5  # The small tensors go exactly.


@on_gloo(2)
def test_residuals_outlive_rebuilt_buckets_and_a_file_and_an_unused_step():
    """The sum of the means then has one step's error, and none after a flush."""
    for kind, error in (torch.float32, 1e-7), (torch.bfloat16, 1e-3):
        local, plain, options = mlp().to(kind), mlp().to(kind), {"flush": 6}
        (model, state), total, expected = hooked(local, **options), 0, 0
        for step in range(6):
            if step == 3:
                kept = saved(state.state_dict()) if kind == torch.float32 else pickle.dumps(state)
                model, state = hooked(local := copy.deepcopy(local), **options)
                state.load_state_dict(
                    pickle.loads(kept).state_dict() if kind.itemsize == 2 else kept
                )
            for each in model, plain:
                each.zero_grad()
                (loss_of(each, step) * (step != 2)).backward()
            assert step != 2 or not local[0].weight.grad.any()
            total += local[0].weight.grad.double()
            expected += mean_of(plain[0].weight.grad)
            assert step != 4 or (total - expected).abs().max() > 3e-4
        torch.testing.assert_close(total, expected, rtol=0, atol=error)


@on_gloo(2)
def test_a_bucket_travels_while_backward_goes_on():
    model, state = hooked(nn.Sequential(*mlp(), *mlp(1)))
    train(model, torch.optim.SGD(model.parameters()), range(2))
    before, deadline = state.stats.sent_bytes, time.monotonic() + 60

    def hold_up(gradient):
        while state.stats.sent_bytes == before:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    model.module[0].weight.register_hook(hold_up)
    loss_of(model, 2).backward()


@on_gloo(2)
def test_no_loss_scale_or_overflow_reaches_a_later_step():
    for is_told in False, True:
        scaler, plain = torch.amp.GradScaler("cpu", 2.0**16), mlp()
        model, _ = hooked(mlp(), grad_scaler=scaler if is_told else None)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        for step, scale in enumerate([None, None, None, 2.0, 2.0**20, None]):
            for each in model, plain:
                each.zero_grad()
            blow = 1e36 if step == 1 and dist.get_rank() else 1
            scaler.scale(loss_of(model, step) * blow).backward()
            scaler.step(optimizer)
            scaler.update(scale)
            loss_of(plain, step).backward()
            got, expected = model.module[0].weight.grad, mean_of(plain[0].weight.grad)
            assert step == 1 or (got - expected).norm() < 0.4 * expected.norm(), step
            assert step != 2 or scaler.get_scale() == 2**15


@on_gloo(2)
def test_sparse_gradients_names_and_auto():
    def run(codec):
        torch.manual_seed(0)
        local = nn.Sequential(nn.Embedding(9, 64, sparse=True), *mlp())
        options = {"model": local, "per_parameter": {"[13].*": "exact"}} if codec == "int4" else {}
        model = hooked(local, codec, **options)[0] if codec else DDP(local)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(7):
            optimizer.zero_grad()
            model(torch.tensor([step, step, dist.get_rank()])).square().mean().backward()
            optimizer.step()
        return model

    assert_close(run("int4"), expected := run(None))
    assert_close(run("auto"), expected, 0.01)


@on_gloo(2)
def test_ranks_that_disagree_all_get_the_error():
    model, _ = hooked(mlp(), ["int4", "int8"][dist.get_rank()])
    with pytest.raises(RuntimeError, match="the ranks disagree on the codec"):
        loss_of(model, 0).backward()


def test_what_a_hook_cannot_do_is_refused():
    for codec, options, kind, message in [
        ("1-bit", {}, ValueError, "onebit .*DistributedOptimizer"),
        ("int8", {"per_parameter": {"*": "adaptive"}}, ValueError, "DistributedOptimizer"),
        ("int8", {"per_parameter": {"*": "int4"}}, ValueError, "give model="),
        ("int8", {"look_ahead": True}, TypeError, "cannot take look_ahead"),
        ("int8", {"flush": "epoch"}, ValueError, "knows no epochs"),
    ]:
        with pytest.raises(kind, match=message):
            ubt.QuantizationState(codec, **options)
    with pytest.raises(ValueError, match="has format 9"):
        ubt.QuantizationState().load_state_dict({"format": 9})
    with pytest.raises(RuntimeError, match="init_process_group first"):
        ubt.DistributedOptimizer(torch.optim.SGD(mlp().parameters()), mlp())
