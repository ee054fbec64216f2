import contextlib
import copy
import functools
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same_on_all_ranks, everyones, mean_of, on_gloo
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch_models import Mixed, assert_close, batch, loss_of, mlp, saved, train, wrapped

import chainer_ub.torch as ubt
from chainer_ub.torch import _rules

MOMENTUM = functools.partial(optim.SGD, momentum=0.9)


def unsent(optimizer, name="0.weight"):
    residuals = optimizer.state_dict()["chainer_ub"]["exchange"]["residuals"]
    return next(each for key, each in residuals.items() if key.startswith(f"{name}:"))


def looks_ahead(optimizer):
    return set(optimizer.state_dict()["chainer_ub"]["updates"]["weights"])


@on_gloo(1, 3)
def test_exact_updates_or_gradients_are_ddps_training():
    """With groups, a scheduler, accumulation, ties, buffers, and layers unused or added late."""

    def run(**options):
        local = Mixed(seed=dist.get_rank())
        groups = [{"params": local.first.parameters(), "lr": 0.03, "weight_decay": 0.1}]
        late = {*local.first.parameters(), local.third.bias}
        groups.append({"params": [p for p in local.parameters() if p not in late]})
        optimizer = optim.SGD(groups, 0.1, 0.9, nesterov=True)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.2], 8)
        model = local if options else DDP(local, find_unused_parameters=True)
        if options:
            optimizer = ubt.DistributedOptimizer(optimizer, model, "exact", **options)
            assert_same_on_all_ranks(model.state_dict().values())
        for step in range(6):
            if step == 3:
                optimizer.add_param_group({**groups[1], "params": [local.third.bias]})
                scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            model.zero_grad()
            for part in range(2):
                used = step != 2 and (step + dist.get_rank()) % 2 == 0
                loss_of(model, 2 * step + part, optional=used).backward()
            optimizer.step()
            scheduler.step()
        if options:
            assert_same_on_all_ranks(model.state_dict().values())
            assert bool(looks_ahead(optimizer)) == (
                options["look_ahead"] and dist.get_world_size() > 1
            )
        return local

    expected = run()
    for look_ahead in True, False:
        model = run(look_ahead=look_ahead)
        assert_close(model, expected)
        if dist.get_rank() == 0:
            torch.testing.assert_close(model.state_dict(), expected.state_dict())


@on_gloo(2)
def test_every_optimizer_takes_its_own_steps():
    """On equal batches where it looks ahead, and else on DDP's mean gradient."""
    decay, adam = {"weight_decay": 0.1}, {"eps": 1e-4, "weight_decay": 0.1}
    ahead = [
        (optim.SGD, {"momentum": 0.9, "maximize": True, "fused": True, **decay}),
        (optim.Adam, {"amsgrad": True, "foreach": True, **adam}),
        (optim.AdamW, {"fused": True, **adam}),
        (optim.NAdam, {"decoupled_weight_decay": True, **adam}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5, **adam}),
        (optim.Adagrad, adam),
    ]
    others = optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD, optim.RAdam, optim.Rprop
    for kind, settings in [*ahead, *((kind, {}) for kind in others)]:
        kind, rank = functools.partial(kind, **settings), 0 if settings else None
        model, expected = mlp(), DDP(mlp())
        optimizer = wrapped(model, "exact", kind, look_ahead=True, bucket_size="8k")
        train(model, optimizer, range(2), rank)
        with mock.patch.object(_rules, "_LARGE_VALUES", 100):  # These go in parts.
            train(model, optimizer, range(2, 4), rank)
        train(expected, kind(expected.parameters(), 0.01), range(4), rank)
        assert len(looks_ahead(optimizer)) == 4 * bool(settings), kind
        assert_close(model, expected.module)


@on_gloo(2)
def test_lbfgs_sees_the_mean_loss_and_gradient():
    def run(model, optimizer, ranks):
        def closure():
            optimizer.zero_grad()
            (loss := sum(loss_of(model, 0, rank) for rank in ranks) / len(ranks)).backward()
            return loss

        optimizer.step(closure)
        return model

    kind = functools.partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    model, expected = mlp().double(), mlp().double()
    run(model, wrapped(model, kind=kind, lr=1), [dist.get_rank()])
    assert_close(model, run(expected, kind(expected.parameters(), 1), [0, 1]), 1e-9)


@on_gloo(2)
def test_training_sees_the_local_weights_and_all_else_the_shared():
    for kind in torch.float32, torch.float64, torch.bfloat16:
        model = mlp().to(kind)
        optimizer, x = wrapped(model), batch(9, 0, kind)[0]
        train(model, optimizer, range(3))
        shared, local = copy.deepcopy(model), copy.deepcopy(model)
        for layer in 0, 2:
            local[layer].weight.data += unsent(optimizer, f"{layer}.weight")
        assert not torch.equal(local(x), shared(x))
        optimizer.zero_grad()
        y = model(x)
        with torch.no_grad():  # In the midst of a pass.
            assert torch.equal(model(x), shared(x))
        assert torch.equal(y, local(x))
        for each in y, local(x):
            each.square().sum().backward()
        assert torch.equal(model[0].weight.grad, local[0].weight.grad)
        assert torch.equal(model.eval()(x), shared(x))
        assert torch.equal(model.train()[0](x), local[0](x))
        y = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        assert torch.equal(y, local(x))
        torch.testing.assert_close(model.state_dict(), shared.state_dict(), rtol=0, atol=0)
        assert b"chainer_ub" not in pickle.dumps(model)
        model(x)
        del optimizer
        assert_close(model, shared, 0)


@on_gloo(3)
def test_no_update_is_lost_and_a_script_may_train_in_eval_mode():
    """Plain SGD's steps, each at a rank's own local weights, all arrive with the flush."""
    for kind, error in (torch.float32, 1e-6), (torch.bfloat16, 6e-4):
        model = mlp().to(kind).eval()
        optimizer = wrapped(model, "onebit", optim.SGD, 0.5, flush=6, exchange="ring")
        expected = model[0].weight.detach().double()
        for step in range(6):
            shared = model[0].weight.clone()
            optimizer.zero_grad()
            loss_of(model, step).backward()
            assert torch.equal(model[0].weight, shared) == (step == 0)
            expected -= 0.5 * mean_of(model[0].weight.grad)
            optimizer.step()
            assert_same_on_all_ranks(model.parameters())
        torch.testing.assert_close(model[0].weight.double(), expected, rtol=0, atol=error)


@on_gloo(3)
def test_adam_keeps_its_step_size_and_onebit_keeps_up():
    def run(model, optimizer):
        train(model, optimizer, range(45))
        with torch.no_grad():
            return float(sum(loss_of(model, step, 0) for step in range(900, 910)))

    model, exact = mlp(), DDP(mlp())
    optimizer = wrapped(model, lr=0.002, warmup_steps=1)
    assert run(model, optimizer) < 1.04 * run(exact, optim.Adam(exact.parameters(), 0.002))
    assert len(looks_ahead(optimizer)) == 4 and optimizer.stats.ratio > 4


@on_gloo(2)
def test_clipping_goes_by_the_mean_gradient():
    expected = DDP(mlp())
    plain = MOMENTUM(expected.parameters(), 1)
    for step in range(4):
        plain.zero_grad()
        loss_of(expected, step).backward()
        norm = float(clip_grad_norm_(expected.parameters(), 0.05))
        plain.step()
    for look_ahead, error in (False, 1e-5), (True, 0.04):
        model = mlp()
        optimizer = wrapped(
            model, "exact", MOMENTUM, 1, max_grad_norm="0.05", look_ahead=look_ahead
        )
        train(model, optimizer, range(4))
        assert optimizer.grad_norm == pytest.approx(norm, rel=error) and norm > 0.1
        assert_close(model, expected.module, error / 50)


@on_gloo(2)
def test_a_script_that_clips_gets_the_mean_from_then_on():
    model = mlp()
    optimizer = wrapped(model, kind=MOMENTUM)
    for step in range(5):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        for param in model.parameters():
            param.grad /= 3  # Which is linear, and no cause.
        if step >= 2:
            assert bool(looks_ahead(optimizer)) == (step == 2)
            norms = everyones(float(clip_grad_norm_(model.parameters(), 0.01)))
            assert (norms[0] == norms[1]) == (step > 2)
        optimizer.step()
    assert_same_on_all_ranks(model.parameters())


@on_gloo(2)
def test_autocast_and_a_grad_scaler_whose_one_rank_overflows():
    def run(scaler, unscale=False):
        model = mlp()
        optimizer = wrapped(
            model, kind=functools.partial(optim.AdamW, fused=True), max_grad_norm=0.1
        )
        for step in 0, 1, 9, 2, 3:
            if step == 9 and not scaler.is_enabled():
                continue
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model, step) * (1e38 if step == 9 and dist.get_rank() else 1)
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert len(looks_ahead(optimizer)) == 4
        return model

    expected = run(torch.amp.GradScaler("cpu", enabled=False))
    for unscale in False, True:
        scaler = torch.amp.GradScaler("cpu", 2.0**14, growth_interval=2)
        assert_close(run(scaler, unscale), expected, 0)
        assert scaler.get_scale() == 2**15


@on_gloo(3)
def test_it_resumes_bit_for_bit_and_on_other_ranks():
    def make(seed, group=None):
        model = Mixed(seed)
        return model, wrapped(model, kind=optim.AdamW, min_size=100, process_group=group)

    model, optimizer = make(0)
    train(model, optimizer, range(3))
    weights, state = saved(model.state_dict()), saved(optimizer.state_dict())
    train(model, optimizer, range(3, 6))
    resumed, again = make(1)
    resumed.load_state_dict(weights)
    again.load_state_dict(copy.deepcopy(state))
    train(resumed, again, range(3, 6))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    first, pair, single = everyones(state)[0], dist.new_group([0, 1]), dist.new_group([2])
    expected = (
        weights["first.weight"] + first["chainer_ub"]["exchange"]["residuals"]["first.weight:64x32"]
    )
    resumed, again = make(2, pair if dist.get_rank() < 2 else single)
    resumed.load_state_dict(weights)
    again.load_state_dict(first)
    resumed.to(memory_format=torch.contiguous_format)
    again.param_groups[0]["lr"] = 0.0
    train(resumed, again, [3])
    behind = unsent(again, "first.weight") if dist.get_rank() < 2 else torch.zeros(64, 32)
    dist.all_reduce(behind, group=pair if dist.get_rank() < 2 else single)
    torch.testing.assert_close(resumed.first.weight + behind / 2, expected)
    assert int(again.state[resumed.first.weight]["step"]) == 4

    resumed, again = make(3)
    if dist.get_rank() == 0:
        resumed.load_state_dict(weights)
        again.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="differed after loading"):
        train(resumed, again, [3])
    assert torch.equal(resumed.first.weight, weights["first.weight"])
    train(resumed, again, [3])
    assert_same_on_all_ranks(resumed.state_dict().values())

    plain = optim.AdamW(resumed.parameters())
    plain.load_state_dict(state)
    again.load_state_dict(plain.state_dict())
    train(resumed, again, [4])
    state["chainer_ub"]["format"] = 2
    with pytest.raises(ValueError, match="has format 2"):
        again.load_state_dict(state)


@on_gloo(2)
def test_what_look_ahead_cannot_vouch_for_falls_back_and_says_why():
    def falls_back(cause, model, optimizer, steps=3, loss=loss_of, after=lambda: None):
        with contextlib.redirect_stderr(said := io.StringIO()):
            for step in range(steps):
                optimizer.zero_grad()
                loss(model, step).backward()
                optimizer.step()
                after()
        assert (cause in said.getvalue()) == (dist.get_rank() == 0), said.getvalue()
        assert "0.weight" not in looks_ahead(optimizer)
        assert_same_on_all_ranks(model.parameters())

    def own_batch(model, step):
        return loss_of(model, 0)

    model = mlp()
    falls_back("batches differ", model, optimizer := wrapped(model, lr=1e-4), 43, own_batch)
    assert_same_on_all_ranks(optimizer.state[model[0].weight].values())

    model, mask = mlp(), torch.rand(80, 64) < 0.5
    model[0].weight.data *= mask
    model[0].weight.register_hook(lambda gradient: gradient * mask)
    falls_back("pruning mask", model, wrapped(model))

    model = mlp()
    clamp = functools.partial(model[0].weight.data.clamp_, -0.05, 0.05)
    falls_back("keeps writing", model, wrapped(model, "adaptive"), 6, after=clamp)

    def clamping(model, step):
        model[2](torch.ones(80))
        model[0].weight.data.clamp_(-0.1 / (step + 1), 0.1 / (step + 1))
        return loss_of(model, step)

    model = mlp()
    falls_back("between forward and step", model, wrapped(model, lr=1e-3), 2, clamping)
    assert model[0].weight.abs().max() < 0.053

    model = mlp()
    model[2].weight.data = model[0].weight.data.T
    falls_back("share their memory", model, wrapped(model))

    model = mlp()
    falls_back("can be seen", model, wrapped(model), loss=lambda m, _: m[0].weight.sin().sum())

    model = mlp()
    other = wrapped(model)
    falls_back("two optimizers", model, wrapped(model), after=other.step)

    model = mlp()
    (optimizer := wrapped(model)).optimizer.register_step_post_hook(lambda *_: None)
    falls_back("step hooks", model, optimizer)

    def rows(model, step):
        return (model[0](torch.tensor([step])) if dist.get_rank() else 0) + model[1].bias.sum()

    model = nn.Sequential(nn.Embedding(99, 64, sparse=True), nn.Linear(2, 2))
    expected = model[0].weight.detach().clone()
    optimizer, expected = wrapped(model, kind=optim.SGD, lr=1), everyones(expected)[0]
    falls_back("sparse", model, optimizer, loss=lambda *given: rows(*given).sum())
    assert torch.equal(model[0].weight, expected - (torch.arange(99) < 3)[:, None] / 2)


@on_gloo(2)
def test_ddp_and_compile_around_the_model_change_nothing():
    plain, inside, compiled = mlp(), mlp(), torch.compile(mlp(), backend="eager")
    for model in plain, DDP(inside), compiled:
        optimizer = wrapped(model)
        with pytest.warns(match="global hooks") if model is compiled else contextlib.nullcontext():
            train(model, optimizer, range(3))
        assert "0.weight" in looks_ahead(optimizer)
    assert_close(inside, plain, 0)
    assert_close(compiled._orig_mod, plain, 0)


@on_gloo(2)
def test_auto_picks_after_five_steps():
    model = mlp()
    train(model, optimizer := wrapped(model, "auto"), range(7))
    assert optimizer.state_dict()["chainer_ub"]["exchange"]["choice"]
    assert_same_on_all_ranks(model.parameters())


@on_gloo(2)
def test_ranks_that_disagree_or_fail_all_get_the_error():
    rank, model = dist.get_rank(), mlp()
    for kind, message, make in [
        (ValueError, "disagree on the codec", lambda: wrapped(model, ["int4", "onebit"][rank])),
        (ValueError, "disagree on lr", lambda: wrapped(model, lr=0.1 + rank)),
        (ValueError, "disagree on weight", lambda: wrapped(nn.Linear(2, 3 + rank))),
        (ValueError, "max_grad_norm is -1", lambda: wrapped(model, max_grad_norm=1 - 2 * rank)),
        (ValueError, "not initialized", lambda: wrapped(nn.LazyLinear(3))),
        (TypeError, "cannot take overlap", lambda: wrapped(model, overlap=True)),
        (TypeError, "must be a torch.optim", lambda: ubt.DistributedOptimizer(model, model)),
        (
            ValueError,
            "none of the",
            lambda: ubt.DistributedOptimizer(optim.SGD(mlp().parameters()), model),
        ),
    ]:
        with pytest.raises(kind, match=message):
            make()
    optimizer = wrapped(model)
    train(model, optimizer, range(2))
    before = copy.deepcopy(model)
    with pytest.raises((ZeroDivisionError, RuntimeError)[rank], match="division by zero"):
        optimizer.step(lambda: 1 / rank)
    optimizer.param_groups[0]["lr"] += rank
    with pytest.raises(ValueError, match="disagree on lr of parameter group 0"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.01
    moments = optimizer.state[model[0].weight]
    kept, moments["exp_avg"] = moments["exp_avg"], moments["exp_avg"][rank:]
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()
    assert_close(model, before, 0)
    moments["exp_avg"] = kept
    model[0].weight.data[0, 0] += rank
    with pytest.warns(RuntimeWarning, match="0.weight had drifted"):
        train(model, optimizer, [2])
    assert_same_on_all_ranks(model.parameters())
