import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl
from support import algorithms_used, assert_matches_stock, random, run_python

import chainer_ub as ub
from chainer_ub.convolution.cpu import engine, native


def convolve(seed=0):
    arrays = random(6, 8, 14, 14 + seed, seed=seed), random(12, 8, 3, 3), random(12)
    assert_matches_stock(ub.functions.convolution_2d, arrays, pad=1)


def blas_threads():
    return {
        each["num_threads"]
        for each in threadpoolctl.threadpool_info()
        if each["user_api"] == "blas"
    }


@pytest.mark.parametrize("threads", [1, 2])
def test_follows_the_blas_thread_count_and_restores_it(threads):
    engine.current_engine()
    with threadpoolctl.threadpool_limits(threads):
        convolve()
        assert engine.current_engine().key.endswith(f"; {threads} threads")
        with pytest.raises(KeyboardInterrupt), engine.current_engine().workspace(0, 0):
            assert blas_threads() == {1}
            raise KeyboardInterrupt
        assert blas_threads() == {threads}


def test_python_threads_share_the_workspace_safely():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(convolve, list(range(4)) * 6))
    assert algorithms_used()


def test_works_in_a_forked_child():
    with threadpoolctl.threadpool_limits(2), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        convolve()
        child = multiprocessing.get_context("fork").Process(target=convolve, args=(1,), daemon=True)
        child.start()
        convolve(2)
        child.join(60)
    assert child.exitcode == 0


def test_without_kernels_the_reference_runs(monkeypatch):
    def missing():
        raise OSError("not built")

    monkeypatch.setattr(native, "instruction_sets", missing)
    engine._best_instruction_set.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="slow.*not built"):
            convolve()
    finally:
        engine._best_instruction_set.cache_clear()
    assert algorithms_used() == {"reference"}


def test_the_engine_does_not_import_chainer():
    code = "import sys, chainer_ub.convolution.runtime, chainer_ub.convolution.cpu.engine"
    assert run_python("-c", f"{code}; print('chainer' in sys.modules)").stdout == "False\n"
