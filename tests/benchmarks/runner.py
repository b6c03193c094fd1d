"""Run one contender on one case: decide whether it can run, warm it up, check it and time it."""

import contextlib
import functools

import pytest
import torch

import qlayers
from tests.benchmarks import accuracy, estimates, meters
from tests.benchmarks.meters import DEVICE
from tests.benchmarks.names import BOTH, FORWARD, GRAPH, ONE_THREAD, OTHER_ALGEBRA, OURS
from tests.overrule import favouring

TOLERANCE = {"float32": 1e-5, "high": 5e-3, "autocast": 5e-2}
RIVAL_TOLERANCE = 1e-3  # enough to show that a rival computes the same thing
HOPELESS = 3  # times the estimate of the best rival
# These need gigabytes or many seconds a call on a CPU, though their estimates do not show it.
_SLOW_ON_CPU = {"dense-large": ("expert", "packed", "packed compiled", "packed oneDNN")}


class Timer:
    """Times one step through pytest-benchmark, in as many rounds as its length allows, or says why it was not run."""

    def __init__(self, benchmark, options, too_late):
        self.benchmark, self.options, self.too_late = benchmark, options, too_late
        self.record = benchmark.extra_info

    def describe(self, group, case, contender, pass_, **details):
        self.benchmark.group = f"{group}: {case}, {pass_}"
        self.record.update(group=group, case=case, contender=contender, timed=pass_, **details)
        if self.options.only_qlayers and not contender.startswith(OURS):
            self.record.clear()
            pytest.skip("--only-qlayers")
        if self.too_late:
            self.leave_out("time")

    def leave_out(self, reason, **details):
        self.record.update(left_out=reason, **details)
        pytest.skip(f"{reason} {details or ''}")

    def require_room(self, needed):
        if needed > estimates.room(DEVICE):
            self.leave_out("memory", needed=needed)

    def compile(self, function, dynamic=False, fullgraph=True):
        # With fullgraph, a rival that fails to compile raises instead of quietly running eagerly.
        backend = "eager" if self.options.tiny else "inductor"
        return torch.compile(function, dynamic=dynamic, fullgraph=fullgraph, backend=backend)

    def warm_up(self, step, compiled, inspect):
        """Show the first result to `inspect`. Return what that says, the peak bytes and the seconds of a call."""
        start = meters.clock()
        result, peak = meters.with_peak(step)
        once = meters.clock() - start
        verdict = inspect(result)
        del result
        if compiled or once < 1:  # the first call also counted compilation and other set-up
            start = meters.clock()
            peak = meters.with_peak(step)[1]
            once = meters.clock() - start
        return verdict, peak, once

    def time(self, step, once=0.0, budget=0.4):
        """`once` is the rough length of a call, if known; short ones are measured again, warm."""

        def call():
            step()  # pytest-benchmark would keep a result alive through the next round

        if self.options.tiny:
            return self.benchmark.pedantic(call)
        if once < 0.1:
            once = min(meters.seconds(call) for _ in range(2 if once > 0.01 else 4))
        iterations = max(1, min(200, int(0.01 / once)))
        fewest = 3 if once < 1 else 2 if once < 3 else 1
        rounds = max(fewest, min(25, int(budget / (once * iterations))))
        self.benchmark.pedantic(call, rounds=rounds * self.options.effort, iterations=iterations)


class Arena:
    """The inputs and float64 answers that all contenders of a case share."""

    def __init__(self, case):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.inputs = [x.requires_grad_(x.is_floating_point()) for x in case.workload.inputs()]
            with torch.no_grad():
                batched = len(self.inputs) - {"none": 0, "vectors": 1, "tables": 2}[case.workload.shared]
                row = case.workload.exact(*(x[:1] for x in self.inputs[:batched]), *self.inputs[batched:])
            self.upstream = torch.randn(len(self.inputs[0]), *row.shape[1:])
        self.judge = accuracy.Judge(case.workload, self.inputs, self.upstream)
        self.seconds = {}  # of a forward and backward call, for the contenders that are warm


@functools.lru_cache(maxsize=1)
def arena_of(case):
    return Arena(case)


@contextlib.contextmanager
def _restoring(setter, value, previous):
    setter(value)
    try:
        yield
    finally:
        setter(previous)


@contextlib.contextmanager
def _conditions(case, contender, function, inputs):
    with contextlib.ExitStack() as stack:
        if case.setting == "high":
            stack.enter_context(_restoring(torch.set_float32_matmul_precision, "high", "highest"))
        if contender == ONE_THREAD:
            stack.enter_context(_restoring(torch.set_num_threads, 1, torch.get_num_threads()))
        if contender == OTHER_ALGEBRA:
            stack.enter_context(favouring(_algebra(function, inputs), by=-1e13))
        yield


def _algebra(function, inputs):
    with torch.no_grad():
        return next((step.operation for step in qlayers.explain(function, *inputs) if step.costs), None)


def _screen(timer, case, contender):
    """Leave out a rival that would not fit in memory or has no chance of being the fastest."""
    workload = case.workload
    if workload.rivals[contender].formula is None:
        return
    costs = {name: estimates.estimate(workload.rivals[name].formula, workload.shapes) for name in case.rivals}
    timer.require_room(costs[contender].peak)
    if timer.options.all_rivals or (contender == "naive" and case.group != "sweep"):
        return
    own, best = costs[contender].seconds(DEVICE), min(cost.seconds(DEVICE) for cost in costs.values())
    if own > max(HOPELESS * best, 0.05 if case.group == "sweep" else 1):
        timer.leave_out("estimate", times_the_best=round(own / best, 1))
    if DEVICE == "cpu" and contender in _SLOW_ON_CPU.get(case.name, ()):
        timer.leave_out("slow")


def _function(timer, case, contender):
    if contender.startswith(OURS):
        function = case.workload.ours
    else:
        dynamic = case.group == "sweep" and not timer.options.static_sweeps
        function = case.workload.rivals[contender].build(lambda f, dynamic=dynamic: timer.compile(f, dynamic))
    if case.setting == "autocast":
        return torch.autocast(DEVICE, torch.bfloat16)(function)
    return function


def assert_accurate(record, setting, rival, judge):
    errors, allowed = record["errors"], max(TOLERANCE[setting], RIVAL_TOLERANCE if rival else 0)
    record["accurate"] = False
    if max(errors.values()) > allowed:
        plain = judge.plain_errors()
        for part, error in errors.items():
            assert error <= max(allowed, 3 * plain[part]), f"error of the {part}; plain torch has {plain[part]:.1e}"
    record["accurate"] = True


def run(timer, case, contender, pass_):
    rival = not contender.startswith(OURS)
    timer.describe(case.group, case.name, contender, pass_, sizes=case.sizes, setting=case.setting, axis=case.axis)
    if rival:
        _screen(timer, case, contender)
    arena = arena_of(case)
    function, inputs, upstream = _function(timer, case, contender), arena.inputs, arena.upstream
    record, errors = timer.record, None

    def step():
        return accuracy.differentiate(function, inputs, upstream)

    def inspect(results):
        return arena.judge.errors(results, rival), meters.size_of(results), results[0].dtype

    with _conditions(case, contender, function, inputs):
        if not rival and pass_ == BOTH and case.workload.shared == "vectors":
            record["algebra"] = _algebra(function, inputs)
        if pass_ == BOTH or contender not in arena.seconds:
            compiled = rival and case.workload.rivals[contender].compiled
            try:
                (errors, returned, dtype), peak, arena.seconds[contender] = timer.warm_up(step, compiled, inspect)
            except torch.OutOfMemoryError:
                if not rival:
                    raise
                timer.leave_out("memory")
            upstream = upstream.to(dtype)  # a rival under autocast returns bfloat16
            record.update(errors=errors, scratch=None if peak is None else max(0, peak - returned))
        # The least traffic: each pass reads the inputs and moves the output once, and the gradients are written.
        once_over = meters.size_of([*inputs, upstream])
        record["traffic"] = once_over if pass_ == FORWARD else 2 * once_over + meters.size_of(inputs)
        if pass_ == GRAPH:
            timer.time(meters.as_cuda_graph(step))
        elif pass_ == FORWARD:
            timer.time(lambda: function(*inputs), arena.seconds[contender] / 2, budget=0.2)
        else:
            timer.time(step, arena.seconds[contender], budget=0.15 if case.group == "sweep" else 0.4)
    if errors:
        assert_accurate(record, case.setting, rival, arena.judge)
