"""The check of a kernel before its first use on a GPU. The interpreter stands in for the GPU."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import qlayers as ql
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch
from qlayers.runtime import self_check
from qlayers.runtime.dispatch import Server
from qlayers.runtime.record import OPERATIONS
from tests.benchmarks.blocks import JOBS
from tests.kernels.ahead_of_time import CASES, MORE, arguments_of, both_passes
from tests.kernels.mock_gpu import launching_by

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="on a GPU every test runs the check")
OF_RECORDS = {name: case for name, case in (CASES | MORE).items() if case.name in OPERATIONS}


def trial_of(record, tensors, options, precision="float32"):
    settings = record.sizes(tensors, options)[1] | dict(zip(record.options, options, strict=True), precision=precision)
    server, dtypes = Server("triton", backend.kernel(record.name, {})), [getattr(x, "dtype", None) for x in tensors]
    return self_check.Trial(record, server, torch.device("cpu"), settings, dtypes)


def variants(record, tensors, options, precision):
    """All that Triton compiles a launch for, of each launch in both passes. Nothing runs."""
    found = set()

    def kind(parameter, x):
        if torch.is_tensor(x):
            return x.dtype.to_real()
        if parameter.is_constexpr or x is None:
            return x
        return (x == 1, x % 16 == 0) if type(x) is int and not parameter.do_not_specialize else type(x)

    def on_launch(function, programs, options, arguments):
        parameters = launch.triton.runtime.JITFunction(function.fn, **function.kwargs).params
        found.add((function.fn.__name__, options, *map(kind, parameters, arguments)))
        return True  # as for a first launch, which also compiles what other lengths need

    with launching_by(None), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.listener, "on_launch", on_launch)
        both_passes(record, tensors, options, precision)
    return found


@pytest.mark.parametrize("case", OF_RECORDS.values(), ids=OF_RECORDS)
def test_the_sample_launches_every_variant_that_the_call_does(case):
    torch.use_deterministic_algorithms(False)  # or the operands would be filled
    record, tensors, options = arguments_of(case)
    trial = trial_of(record, tensors, options, case.precision)
    sizes, small_options = record.fit(trial.sizes, trial.options)
    pairs = zip(record.sample_shapes(sizes, small_options), trial.dtypes, strict=True)
    sample = [dtype and torch.empty(shape, dtype=dtype) for shape, dtype in pairs]
    checked = variants(record, sample, small_options, case.precision)
    unchecked = {name for name, *_ in variants(record, tensors, options, case.precision) - checked}
    assert unchecked <= {"sort_padding_kernel"}  # it has one variant, and only large products launch it


@pytest.mark.parametrize("name", ["einsum", "matmul", "concat", "clamp_probabilities", "picked_rows", "constant"])
def test_a_new_length_is_not_checked_again(name):
    case = CASES[name]
    trials = [trial_of(*arguments_of(case._replace(batch=x, tokens=x, dim=x, rows=x))) for x in (5, 48, 70)]
    assert len({self_check._key(trial) for trial in trials}) == 1


ODD = ["einsum-any", "einsum-picks", "einsum-diagonal", "matmul-mixed", "select-mask", "select-picks", "cast", "range"]
ODD += ["window_picks", "pair-one", "pool-one", "sites-one", "orthonormalize"]


@pytest.mark.parametrize("name", ODD)
def test_right_kernels_pass_at_any_dtype_and_at_sizes_of_one(backend_triton, name, monkeypatch):
    monkeypatch.setattr(self_check, "_passed", set())
    self_check.verify(trial_of(*arguments_of(OF_RECORDS[name])))


@pytest.mark.parametrize("name", ["conditional", "unitary"])
def test_a_whole_job_passes_its_checks(backend_triton, forgetful, name, monkeypatch):
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(self_check, "_passed", set())
    job = JOBS[name](tiny=True)
    found = job.ours()
    assert self_check._passed
    with ql.use_backend("reference"):
        torch.testing.assert_close(found, job.ours())


def test_the_check_runs_in_a_thread_that_outlives_the_main_one():
    program = """
import threading, torch, qlayers
from qlayers.runtime import self_check
self_check.CHECKED_DEVICES = ("cpu",)

def late():
    threading.main_thread().join()
    with torch.inference_mode():
        qlayers.functional.polar(torch.ones(2, 3), torch.ones(2, 3))
    print("checked", len(self_check._passed))

threading.Thread(target=late).start()
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.stdout == "checked 1\n", done.stderr


def test_the_check_runs_where_no_thread_can_start(backend_triton, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(self_check, "_passed", set())
    with torch.inference_mode():
        self_check.verify(trial_of(*arguments_of(CASES["polar"]._replace(dim=3))))
    assert len(self_check._passed) == 1
