"""The clock and the memory gauge."""

import ctypes
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from tests.benchmarks.jobs import DEVICE

_TURN = 0.005  # seconds


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(step, repeats=1):
    start = clock()
    for _ in range(repeats):
        step()
    return (clock() - start) / repeats


def seconds_on_gpu(step, whole):
    """The device's own time. It spins for longer than the `whole` step takes, so that it never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(6e9 * whole))  # clock cycles, of which a second has at most 3e9
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def median_seconds(step, budget):
    """Of as many calls as the budget allows, and at least one."""
    times = [seconds(step)]
    while sum(times) < budget:
        times.append(seconds(step))
    return statistics.median(times)


def take_turns(steps, budget):
    """The median seconds of each step. They take turns, so that a noisy machine slows them all alike.

    A turn repeats a short step for a few milliseconds. A budget of zero times each step once.
    """
    first = {name: seconds(step) for name, step in steps.items()}
    if not budget or not steps:
        return first
    times = {name: [once] for name, once in first.items()}
    rounds, fewest, end = 1, 3 if sum(first.values()) > budget else 7, clock() + budget
    while rounds < fewest or clock() < end:
        rounds += 1
        for name, step in steps.items():
            times[name].append(seconds(step, repeats=max(1, int(_TURN / times[name][-1]))))
    return {name: statistics.median(found) for name, found in times.items()}


def size_of(tensors):
    return sum(size_of([x._indices(), x._values()]) if x.is_sparse else x.nbytes for x in tensors)


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(step):
    """Return step() and the most bytes held at once beyond those held before, or None where that cannot be read.

    On the CPU this is the resident high-water mark of the process, so it counts what C++ code allocates by itself.
    """
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return step(), torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return step(), None
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return step(), _resident("VmHWM") - before


def waits_for_gpu(step):
    """Such a step cannot be captured, and a capture that fails would spoil those that follow."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as problem:
        if "synchroniz" not in str(problem):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def as_cuda_graph(step):
    """Capture a step and return its replay."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    graph.step = step  # a replay uses the tensors that the step holds, so they must not be freed
    return graph.replay
