import copy
import pickle
import sys
import threading
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.functions import convolution_2d
from support import assert_close, entries, forget_plans, random, run_python

import chainer_ub as ub


class Scaled(L.Convolution2D):
    def forward(self, x, scale=2):
        return scale * super().forward(x)


class Masked(L.Convolution2D):
    def __call__(self, x):
        return convolution_2d(x, self.W * (self.W.array > 0), self.b, pad=self.pad)


class Plain(L.Deconvolution2D):
    pass


class Model(chainer.Chain):
    def __init__(self):
        super().__init__()
        numpy.random.seed(0)
        with self.init_scope():
            self.lazy = L.Convolution2D(None, 4, 3, pad=1)
            self.items = chainer.ChainList(
                L.DilatedConvolution2D(4, 4, 3, 1, 2, 2), Scaled(4, 4, 1)
            )
            self.sequence = chainer.Sequential(
                L.DepthwiseConvolution2D(4, 1, 3), F.tanh, Plain(4, 4, 3)
            )
            self.masked = Masked(4, 4, 3, pad=1)
            self.norm = L.BatchNormalization(4)
        self.alias = self.items[0]
        self.lazy(random(1, 3, 4, 4))

    def forward(self, x):
        h = self.alias(self.items[1](self.items[0](self.norm(self.lazy(x))), scale=3))
        return F.mean(self.masked(self.sequence(h)) ** 2)


NAMES = {"lazy", "items/0", "items/1", "sequence/0", "sequence/1", "masked"}


def layers_planned():
    return {entry.layer for entry in entries()}


def train(model, before=lambda model: None, after=lambda model: None):
    before(model)
    optimizer = chainer.optimizers.MomentumSGD(0.01).setup(model)
    after(model)
    for seed in range(3):
        optimizer.update(model, random(4, 3, 8, 8, seed=seed))
    return numpy.concatenate([param.array.ravel() for param in model.params()])


@pytest.mark.parametrize("when", ["before", "after"])
def test_trains_as_stock_does_whether_before_or_after_setup(when):
    expected = train(Model())
    assert layers_planned() == set()
    assert_close(train(Model(), **{when: ub.convert}), expected)
    assert layers_planned() == NAMES


def test_keeps_every_object_and_is_idempotent():
    model = Model()
    objects = [*model.links(), *model.params()]
    assert ub.convert(model) is model
    classes = [type(link) for link in model.links()]
    ub.convert(model)
    assert [type(link) for link in model.links()] == classes
    assert all(a is b for a, b in zip(objects, [*model.links(), *model.params()], strict=True))
    assert type(model.lazy) is ub.links.Convolution2D
    assert type(model.norm) is ub.links.BatchNormalization
    assert isinstance(model.masked, Masked) and isinstance(model.masked, ub.links.Convolution2D)


def test_a_bare_lazy_link():
    link = ub.convert(Scaled(None, 2, 3))
    assert link.forward(random(1, 5, 4, 4)).shape == (1, 2, 2, 2)
    assert len(entries()) == 1


def test_a_subclass_that_fails_leaves_chainer_unpatched():
    with pytest.raises(chainer.utils.type_check.InvalidType):
        ub.convert(Scaled(4, 4, 3))(random(1, 5, 4, 4))
    L.Convolution2D(5, 4, 3)(random(1, 5, 4, 4))
    assert entries() == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_stay_converted(duplicate):
    assert_close(train(duplicate(ub.convert(Model()))), train(Model()))
    assert layers_planned() == NAMES


def test_a_model_that_holds_its_last_graph_can_be_copied():
    model = ub.convert(L.Classifier(L.Convolution2D(3, 4, 3)))
    loss = model(random(2, 3, 4, 4), numpy.zeros((2, 2, 2), "i"))
    assert model.copy("copy").loss.array == loss.array


def test_a_model_that_the_first_release_pickled_opens(monkeypatch):
    """It is ``Model``, converted and then pickled by a script."""
    for users_class in Model, Scaled, Masked, Plain:
        monkeypatch.setattr(sys.modules["__main__"], users_class.__name__, users_class, False)
    model = pickle.loads(Path(__file__).with_name("converted-v1.pickle").read_bytes())
    assert type(model.lazy) is ub.links.Convolution2D
    assert type(model.norm) is ub.links.BatchNormalization
    assert isinstance(model.masked, Masked) and isinstance(model.masked, ub.links.Convolution2D)
    assert_close(train(model), train(Model()))
    assert layers_planned() == NAMES


def test_a_pickled_subclass_loads_in_another_process(tmp_path, monkeypatch):
    mine = type("Mine", (L.Convolution2D,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", mine, False)
    (tmp_path / "p").write_bytes(pickle.dumps(ub.convert(mine(1, 2, 3))))
    script = """
import pickle, chainer, chainer_ub as ub
class Mine(chainer.links.Convolution2D): pass
link = pickle.load(open("p", "rb"))
print(isinstance(link, Mine), isinstance(link, ub.links.Convolution2D))
"""
    assert run_python("-c", script, cwd=tmp_path).stdout == "True True\n"


def test_what_is_not_a_link_is_refused():
    with pytest.raises(TypeError, match="not list"):
        ub.convert([L.Convolution2D(1, 1, 1)])


def test_patch_reaches_links_and_imported_functions_and_then_ends():
    expected, model = train(Model()), Model()
    with ub.patch():
        with ub.patch():
            pass
        assert_close(train(model), expected)
    assert layers_planned() == {"lazy", "0", "1", ""}
    assert len(entries()) == 17  # The first layer's input needs no gradient.
    assert type(model.lazy) is L.Convolution2D
    forget_plans()
    with pytest.raises(KeyError), ub.patch():
        raise KeyError
    train(model)
    assert entries() == []


def test_patch_reaches_other_threads_and_a_later_backward():
    link, outputs = L.Convolution2D(3, 4, 3), []
    with ub.patch():
        thread = threading.Thread(target=lambda: outputs.append(link(random(2, 3, 5, 5))))
        thread.start()
        thread.join()
    F.sum(outputs[0]).backward()
    assert [str(entry.task.kind) for entry in entries()] == ["forward", "backward-filter"]


def test_a_patch_can_be_left_on_and_says_when_it_is_not():
    def is_on():
        y = chainer.functions.relu(chainer.Variable(numpy.ones(2)))
        return type(y.creator).__module__.startswith("chainer_ub.")

    with pytest.warns(UserWarning, match=r"does nothing.*start\(\)"):
        assert "off" in repr(ub.patch())
    patched = ub.patch().start()
    try:
        assert is_on()
    finally:
        patched.stop()
    assert not is_on() and ub.patch()(is_on)()
    with pytest.raises(RuntimeError, match="not been started"):
        patched.stop()
