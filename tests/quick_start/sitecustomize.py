"""For the tests' own interpreters. Searching modules for garbage is a third of a short life."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
