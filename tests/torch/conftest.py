import importlib.util
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))


def pytest_addoption(parser):
    parser.addoption("--require-torch", action="store_true", help="fail, not skip, without PyTorch")


class _WithoutTorch(pytest.Module):
    def collect(self):
        if self.config.getoption("--require-torch", False):
            pytest.fail("PyTorch is not installed", pytrace=False)
        pytest.skip("needs the torch extra", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    """With tests/ on the path, this folder itself passes for a package named torch."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return _WithoutTorch.from_parent(parent, path=module_path)
    return None
