import operator
import pkgutil
import re
import textwrap

import pytest
from support import ROOT, run_python

import chainer_ub

PAGES = ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))
EXAMPLES = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", page.read_text())
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_its_convolutions_are_planned(name):
    planned = "chainer_ub: tuning" in run_python("-c", EXAMPLES[name]).stderr
    assert planned == ("convolution" in EXAMPLES[name].lower())


def test_every_name_that_the_docs_show_resolves():
    text = "\n".join(page.read_text() for page in PAGES)
    names = set(re.findall(r"\b(ub|chainer_ub)\.(?!pth\b|torch\b)(\w+(?:\.\w+)*)", text))
    assert {("ub", "convert"), ("chainer_ub", "nic")} <= names and EXAMPLES
    for package, name in sorted(names):
        if package == "ub":  # These must need no import of their own.
            assert name.partition(".")[0] in chainer_ub.__all__, name
            operator.attrgetter(name)(chainer_ub)
        else:
            pkgutil.resolve_name(f"{package}.{name}")


def test_the_reference_has_every_public_module():
    listed = re.findall(r"automodule:: chainer_ub\.?(\w*)", (ROOT / "docs/api.rst").read_text())
    assert set(listed) == {"", "nic", "torch", *chainer_ub._SUBPACKAGES}
