import copy
import pickle

import chainer
import chainer.links as L
import numpy
import pytest
from chainer.link_hooks import SpectralNormalization
from support import assert_close, entries, random

import chainer_ub as ub

CASES = [
    ("Convolution2D", (6, 3), {"stride": 2, "pad": 1, "groups": 2, "dilate": (1, 2)}),
    ("Convolution2D", (6, (1, 3)), {"nobias": True}),
    ("Deconvolution2D", (6, 3), {"stride": 2, "outsize": (20, 19), "groups": 2, "dilate": 1}),
    ("DilatedConvolution2D", (6, 3), {"dilate": 2, "pad": 1, "initial_bias": 0.5}),
    ("DepthwiseConvolution2D", (2, 3), {"stride": 2, "initial_bias": 0.5}),
]


@pytest.fixture(params=CASES, ids=lambda case: case[0])
def make(request):
    name, arguments, options = request.param

    def make(module, in_channels=4, seed=0):
        numpy.random.seed(seed)
        return getattr(module, name)(in_channels, *arguments, **options)

    return make


def run(link):
    x = chainer.Variable(random(3, 4, 9, 9))
    link.cleargrads()
    y = link(x)
    y.grad = random(*y.shape)
    y.backward()
    return [y.array, x.grad, *(param.grad for param in link.params())]


def assert_same(ours, stock):
    for actual, expected in zip(ours, stock, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("in_channels", [4, None])
def test_matches_stock_from_the_same_seed(make, in_channels):
    assert isinstance(make(ub.links), type(make(L)))
    assert_same(run(make(ub.links, in_channels)), run(make(L, in_channels)))
    assert len(entries()) == 3


@pytest.mark.parametrize("form", ["npz", "hdf5"])
@pytest.mark.parametrize(("saver", "loader"), [(L, ub.links), (ub.links, L)])
def test_snapshots_load_in_both_directions(make, tmp_path, form, saver, loader):
    saved, loaded = make(saver), make(loader, None, seed=1)
    getattr(chainer.serializers, f"save_{form}")(str(tmp_path / "link"), saved)
    getattr(chainer.serializers, f"load_{form}")(str(tmp_path / "link"), loaded)
    assert_same(run(loaded), run(saved))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, chainer.Link.copy, lambda link: pickle.loads(pickle.dumps(link))],
    ids=["deepcopy", "share", "pickle"],
)
def test_copies(make, duplicate):
    link = make(ub.links)
    expected = run(link)
    twin = duplicate(link)
    assert type(twin) is type(link)
    assert_same(run(twin), expected)


def test_a_bad_first_input_does_not_fix_the_channels(make):
    link = make(ub.links, None)
    with pytest.raises(ValueError, match=r"images, channels.*\(4, 8, 8\)"):
        link(random(4, 8, 8))
    assert link.W.array is None


def test_link_hooks_and_static_graphs():
    def losses(module):
        class Model(chainer.Chain):
            @chainer.static_graph
            def forward(self, x):
                return self.second(self.first(x))

        numpy.random.seed(0)
        model, hooked = Model(), module.Convolution2D(None, 4, 3)
        hooked.add_hook(SpectralNormalization())
        with model.init_scope():
            model.first = module.Convolution2D(4, 4, 3)
            model.second = module.Deconvolution2D(4, 2, 3)
        optimizer = chainer.optimizers.SGD(0.1).setup(chainer.ChainList(hooked, model))
        for seed in range(4):
            loss = chainer.functions.mean(model(hooked(random(3, 4, 9, 9, seed=seed))) ** 2)
            optimizer.update(lambda loss=loss: loss)
            yield loss.item()

    assert list(losses(ub.links)) == pytest.approx(list(losses(L)), rel=1e-4)


def test_from_params():
    link = ub.links.Convolution2D.from_params(random(6, 2, 3, 3), random(6), groups=2)
    assert type(link) is ub.links.Convolution2D
    assert_same(run(link), run(L.Convolution2D.from_params(link.W, link.b, groups=2)))


def test_cudnn_fast_is_refused_on_a_cpu():
    with chainer.using_config("compute_mode", "cudnn_fast"):
        link = ub.links.Convolution2D(4, 4, 3)
    with pytest.raises(RuntimeError, match="cudnn_fast"):
        link(chainer.Variable(random(1, 9, 9, 4), layout=link.x_layout))
