import re
import textwrap

import pytest
from support import ROOT, run_python

EXAMPLES = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in (ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst")))
    for number, block in enumerate(
        re.findall(r"code-block:: python\n((?:\n|    .*\n)+)", page.read_text())
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_its_convolutions_are_planned(name):
    planned = "chainer_ub: tuning" in run_python("-c", EXAMPLES[name]).stderr
    assert planned == ("convolution" in EXAMPLES[name].lower())
