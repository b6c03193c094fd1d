"""Other processes, to compile on all the cores and to survive a crash."""

import concurrent.futures
import contextlib
import importlib
import multiprocessing
import os

import torch

from tests.benchmarks.jobs import DEVICE

# Compiling a GPU's kernels takes much longer than timing them. Each process holds a few gigabytes of the device.
COMPILERS = min(16, os.cpu_count() or 1) if DEVICE == "cuda" else 0


@contextlib.contextmanager
def pool_of(count, **options):
    """Fresh processes, which are ended on leaving the block, whether or not they are busy."""
    pool = concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), **options)
    try:
        yield pool
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown(cancel_futures=True)


def _share_the_machine():
    importlib.import_module("torch._inductor.config").compile_threads = 1


def _run_and_release(function, arguments):
    try:
        function(*arguments)
    finally:
        torch.cuda.empty_cache()


def rehearse(function, calls, count, seconds):
    """Fill the compilers' caches on disk by making the calls in `count` processes. Return those that ended in time."""
    with pool_of(count, initializer=_share_the_machine) as pool:
        futures = [pool.submit(_run_and_release, function, arguments) for arguments in calls]
        done, _ = concurrent.futures.wait(futures, seconds)
        return [call for call, future in zip(calls, futures, strict=True) if future in done and not future.exception()]
