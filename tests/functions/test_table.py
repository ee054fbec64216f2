"""Every row of the table of ops, under ``patch``, against stock Chainer in float64."""

import re
import runpy

import chainer
import pytest
import threadpoolctl
from support import ROOT, assert_close, random, value_and_gradients

import chainer_ub as ub
from chainer_ub._chainer import events
from chainer_ub.functions._table import OPS
from chainer_ub.native import kernels as native
from chainer_ub.native.kernels import Kernels, instruction_sets
from chainer_ub.ops.base import TOLERANCE

EXAMPLES = {
    name: example
    for path in (ROOT / "tests/functions/examples").glob("*.py")
    for name, example in runpy.run_path(str(path))["EXAMPLES"].items()
}
"""Each op's function, and the shapes of inputs that it does not leave to Chainer."""
VIEWS = "Reshape", "GetItem"  # They mostly need no kernel.


class KernelsByNode:
    """The types of the nodes that ran, each with whether it called a C kernel."""

    def __init__(self, monkeypatch):
        self.nodes, find = {}, native._function

        def noting(*arguments):
            self.nodes[type(self.running)] = True
            return find(*arguments)

        monkeypatch.setattr(native, "_function", noting)

    def __call__(self, proceed, node, inputs):
        try:
            self.running = node
            return proceed(node, inputs)
        finally:
            self.nodes.setdefault(type(node), False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OPS)
def test_its_kernels_run_and_match_stock(monkeypatch, name, dtype):
    function, *shapes = EXAMPLES[name]
    arrays = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    if name == "resize_images":  # Chainer's checks take only float32.
        monkeypatch.setattr(chainer.global_config, "type_check", False)
    expected = value_and_gradients(function, arrays, "float64")
    with ub.patch(), threadpoolctl.threadpool_limits(2):
        with chainer.FunctionHook():  # Then backward applies nodes, as Chainer's does.
            watched = value_and_gradients(function, arrays)
        with events.node_applied.in_this_thread(seen := KernelsByNode(monkeypatch)):
            actual = value_and_gradients(function, arrays)
    assert all(seen.nodes.get(node) for node in OPS[name].nodes if node.__name__ != "GetItem")
    idle = [node for node, calls in seen.nodes.items() if not calls and node.__name__ not in VIEWS]
    assert not [node for node in idle if "chainer_ub." in node.__module__]
    for ours, stock in zip([*actual, *watched], [*expected] * 2, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, stock)


@pytest.mark.parametrize("name", OPS)
def test_its_nodes_keep_the_names_of_those_that_they_replace(name):
    for node in OPS[name].nodes:
        stock = node.__bases__[-1]
        assert stock.__module__.startswith("chainer.") and node.__name__ == stock.__name__


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.check])
def test_its_check_passes_and_can_fail(name, isa):
    check, kernels = OPS[name].check, Kernels("ops", isa, 2)
    assert check.error(kernels) <= TOLERANCE

    def spoilt(device, xp):
        return [(found * 1.001, right) for found, right in check.pairs(device, xp)]

    assert check._replace(pairs=spoilt).error(kernels) > TOLERANCE


def test_the_docs_list_the_table():
    sections = re.split(r"\n-+\n", (ROOT / "docs/ops.rst").read_text())[1:3]
    terms = ("".join(re.findall(r"^``.*", section, re.M)) for section in sections)
    on_gpu, on_cpu = (set(re.findall(r"``(\w+)``", each)) for each in terms)
    assert on_gpu == {name for name, op in OPS.items() if not op.check or op.check.has_cudnn}
    assert on_cpu == OPS.keys() - on_gpu
