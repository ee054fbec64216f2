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
def test_the_example_runs_and_plans_a_convolution(name):
    assert "chainer_ub: tuning" in run_python("-c", EXAMPLES[name]).stderr
