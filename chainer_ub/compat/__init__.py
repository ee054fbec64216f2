"""Makes Chainer 7.8.1 run on current Python and NumPy, by mending its modules in memory.

Installed files and NumPy's namespace are never changed. ``_mends`` lists what is mended.
"""

from chainer_ub.compat._hook import install, when_imported

__all__ = ["install", "when_imported"]
