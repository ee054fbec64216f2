"""Tests that run on real gloo ranks.

One server imports PyTorch and forks the ranks. Those of one count then serve test after test.
"""

import datetime
import faulthandler
import functools
import inspect
import multiprocessing
import os
import runpy
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "chainer_ub.torch"])
_jobs = {}


def _serve(rank, size, folder, pipe, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments = pipe.recv()
        faulthandler.dump_traceback_later(TIMEOUT - 5)
        try:
            test = load(path)[name].body
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                test(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()


class Job:
    def __init__(self, size, backend="gloo"):
        self._folder, self._pipes, self._processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = rank, size, self._folder.name, theirs, backend
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def run(self, body, arguments, may_exit):
        for pipe in self._pipes:
            pipe.send((inspect.getfile(body), body.__name__, arguments))
        left = self._pipes[:]
        while left:
            ready = wait(left, TIMEOUT)
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in left]} hang"
            for pipe in ready:
                left.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = None if may_exit else "it has exited"
                if failure:
                    pytest.fail(f"rank {self._pipes.index(pipe)}: {failure}", pytrace=False)

    def end(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def on_gloo(*counts, alone=False, backend="gloo"):
    """``alone`` gives the test ranks of its own, which may exit. Arguments must pickle."""

    def decorate(body):
        def test(ranks, **arguments):
            job = (not alone and _jobs.pop((ranks, backend), None)) or Job(ranks, backend)
            try:
                job.run(body, arguments, may_exit=alone)
                if not alone:
                    job, _jobs[ranks, backend] = None, job
            finally:
                if job:
                    job.end()

        names = "ranks", *inspect.signature(body).parameters
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return pytest.mark.parametrize("ranks", counts)(test)

    return decorate


def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def mean_of(tensor):
    """By PyTorch's own allreduce, in float64."""
    total = tensor.detach().double().contiguous().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_same_on_all_ranks(tensors):
    flats = [each.detach().contiguous().view(-1).view(torch.uint8).cpu() for each in tensors]
    assert len(set(everyones(torch.cat(flats).numpy().tobytes()))) == 1, "the ranks differ"
