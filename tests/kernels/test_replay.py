"""Recording and replaying a pass. The interpreter stands in for compiled kernels, and is given bare addresses."""

import ctypes
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from qlayers import _torch
from qlayers.backends import Kernel, KernelFailure, graphs
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch
from qlayers.kernels.tensor.join_columns import Columns, join_columns
from qlayers.runtime import dispatch, replay
from qlayers.runtime.interpreters import Stepwise
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from qlayers.runtime.recording import Buffer
from tests.benchmarks.blocks import JOBS
from tests.kernels.host_cost import stepper
from tests.kernels.interpreter import hasten
from tests.kernels.mock_gpu import as_on_a_gpu, launching_by

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="tests/gpu replays real launches")
interpret = launch.launch_slowly
one_at_a_time = threading.Lock()  # the interpreter has global state


def tensor_at(address, dtype):
    return torch.frombuffer((ctypes.c_char * 16).from_address(address), dtype=dtype) if address else torch.empty(0)


class Compiled:
    """A kernel with both of Triton's launchers. Like a real one, it holds for the alignments that it first saw."""

    function, packed_metadata = 1, (4, 1, 0)

    def __init__(self, log, kernel, programs, options, arguments):
        self.log, self.kernel, self.options = log, kernel, options
        self.pointers = {i: (x.dtype, x.data_ptr() % 16) for i, x in enumerate(arguments) if torch.is_tensor(x)}
        self.start("dispatch", programs, None, [x.data_ptr() if torch.is_tensor(x) else x for x in arguments])

    def start(self, way, programs, stream, arguments):
        self.log.append((way, stream))
        assert all(arguments[i] % 16 == alignment for i, (_, alignment) in self.pointers.items())
        tensors = [tensor_at(x, self.pointers[i][0]) if i in self.pointers else x for i, x in enumerate(arguments)]
        with one_at_a_time:
            interpret(self.kernel, programs, self.options, tensors)

    def run(self, programs, y, z, stream, function, packed, described, on_entry, on_exit, *arguments):
        assert (y, z, function, packed) == (1, 1, self.function, self.packed_metadata)
        self.start("private", programs, stream, arguments)

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.start("public", grid[0], stream, arguments)


@pytest.fixture
def stages(monkeypatch):
    """The stages whose Python has run. Each pass is recorded in its first run."""
    found, run_stage = [], Stepwise.run
    monkeypatch.setattr(Stepwise, "run", lambda self, step, memory: found.append(step) or run_stage(self, step, memory))
    monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", 0)
    return found


@pytest.fixture
def gpu(stages, forgetful, monkeypatch):
    hasten()
    monkeypatch.setattr(_torch, "empty_on_cpu", _torch._empty_strided)  # which fills new memory with NaN in these tests
    gpu = SimpleNamespace(launches=[], stream=7)
    with launching_by(functools.partial(Compiled, gpu.launches), lambda device: gpu.stream):
        yield gpu


def add(first, second):
    return run(OPERATIONS["add"], first, second)


def add_kernel(out, first, second):
    join_columns(out, out.numel(), Columns(first, out.numel()), Columns(second, out.numel()))


@pytest.fixture
def as_add(monkeypatch):
    """Put other Python around the kernel of `add`."""
    return lambda forward: monkeypatch.setattr(backend, "kernel", lambda *_: Kernel(forward, None))


@pytest.mark.parametrize(("name", "large"), [("text-small", 2**24), ("ragged", 300), ("entropy-small", 2**24)])
def test_a_replay_on_new_values_gives_the_same_bits(name, large, gpu, monkeypatch):
    monkeypatch.setattr(replay, "_LARGE", large)
    job = JOBS[name](tiny=True)

    def step():
        output = job.ours()
        return output, *torch.autograd.grad(output, job.leaves, output.detach().cos())

    recorded = step()
    for leaf in job.leaves:
        leaf.data = leaf.data + torch.randn_like(leaf) / 8
    replayed = step()
    monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", 99)
    assert all(map(torch.equal, replayed, step())) and not torch.equal(replayed[0], recorded[0])


def test_every_job_replays_its_launches_without_the_wrappers(stages, monkeypatch):
    monkeypatch.setattr(replay, "RUNS_BEFORE_RECORDING", 1)  # the first run fills the wrappers' caches
    torch.use_deterministic_algorithms(False)  # or each allocation is a launch too
    jobs = {name: maker(tiny=True) for name, maker in JOBS.items()}
    with as_on_a_gpu() as log:
        for name, job in jobs.items():
            step, logs = stepper(job.leaves if JOBS[name].trains else [], job.ours), []
            for _ in range(3):
                stages.clear()
                log.clear()
                step()
                logs.append([x for x in log if x != "zeros"])  # a replay leaves out those of no entries
            assert logs[1] == logs[2], name
            assert not [step.stage.operation.name for step in stages if replay._is_triton(step)], name


def through_views(call):
    scratch = call.first.new_empty(3, call.entries)
    first, second, third = scratch.unbind()
    add_kernel(first, call.first, call.second)
    second.zero_()
    add_kernel(third, torch.sum(scratch[:2], 0), second)
    pairs = torch.view_as_complex(third.clone().view(-1, 2)).conj().resolve_conj().conj().resolve_conj()
    add_kernel(call.result, torch.view_as_real(pairs), torch.zeros(call.entries, dtype=torch.float32))


def as_complex_numbers(call):
    first = torch.view_as_complex(call.first.view(2, 3, 2)).mH.clone()  # not contiguous
    back = torch.view_as_real(first.mH.resolve_conj()[1:]).clone()
    whole = torch.cat([call.first[:6], back.reshape(-1)])
    torch.add(whole.view(2, 6).mT, call.second.view(2, 6).mT, out=call.result.view(2, 6).mT)


def into_a_resized_out(call):
    total = torch.add(call.first, call.second, out=call.first.new_empty(0))
    add_kernel(call.result, total, torch.zeros_like(total))


def through_a_sort(call):
    values, order = call.first.sort()
    add_kernel(call.result, values, call.first.new_zeros(order.shape))
    call.result.mul_(0).add_(call.first).add_(call.second)


ZEROS = torch.zeros(20)


def with_a_constant(call):
    total = torch.empty_like(call.first)
    add_kernel(total, call.first, ZEROS[2 : 2 + call.entries])
    add_kernel(call.result, total, call.second)


def reading_a_value(call):
    add_kernel(call.result, call.first - float(call.first[0]), call.second + call.first[0].item())


def indexing_by_a_value(call):
    both = torch.cat([call.first, call.second]).view(2, -1)
    row = (call.first[0] > 0).long()
    add_kernel(call.result, both[row], both[1 - row])


def writing_by_index(call):
    first = torch.empty_like(call.first)
    first[:] = call.first
    add_kernel(call.result, first, call.second)


@pytest.mark.parametrize(
    ("wrapper", "is_replayed"),
    [
        *[(wrapper, True) for wrapper in (through_views, as_complex_numbers, through_a_sort, with_a_constant)],
        *[(wrapper, False) for wrapper in (reading_a_value, indexing_by_a_value, writing_by_index, into_a_resized_out)],
    ],
)
def test_a_wrapper_may_call_torch(wrapper, is_replayed, as_add, gpu, stages):
    as_add(wrapper)
    for _ in range(4):
        stages.clear()
        first, second = torch.randn(2, 12)
        torch.testing.assert_close(add(first, second), first + second)
    assert bool(stages) != is_replayed


def test_a_recording_under_disabled_modes_is_not_trusted(as_add, gpu):
    as_add(through_views)
    with torch._C.DisableTorchFunction():
        add(*torch.randn(2, 12))
    first, second = torch.randn(2, 12)
    torch.testing.assert_close(add(first, second), first + second)


def test_each_alignment_has_its_own_recording(gpu, stages, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_RECORDINGS", 3)
    for _ in range(2):
        stages.clear()
        for start in range(4):
            first, second = torch.randn(12)[start:][:8], torch.randn(8)
            assert torch.equal(add(first, second), first + second)
    assert len(stages) == 1


def test_operands_that_shared_their_memory_when_recorded_may_part(gpu):
    first, second = torch.randn(2, 8)
    add(first, first.detach())
    assert torch.equal(add(first, second), first + second)


def test_results_of_earlier_calls_stay(as_add, gpu):
    as_add(through_views)
    operands = torch.randn(3, 2, 12)
    torch.testing.assert_close(torch.stack([add(*pair) for pair in operands]), operands.sum(1))


def test_threads_share_a_replay(as_add, gpu):
    as_add(through_views)
    operands = torch.randn(8, 2, 12)

    def in_a_thread(pair):
        with dispatch.use_backend("triton"):
            return add(*pair)

    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(torch.stack(list(threads.map(in_a_thread, operands))), operands.sum(1))


def test_a_replay_launches_on_the_current_stream(gpu):
    add(*torch.randn(2, 8))
    gpu.stream = 9
    add(*torch.randn(2, 8))
    assert gpu.launches[-1] == ("private", 9)


@pytest.mark.parametrize("reason", ["unknown release", "profiler"])
def test_the_public_launcher_serves(reason, gpu, monkeypatch):
    if reason == "unknown release":
        monkeypatch.setattr(triton, "__version__", "3.60.0")
    add(*torch.randn(2, 8))
    if reason == "profiler":
        monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda _: None])
    first, second = torch.randn(2, 8)
    assert torch.equal(add(first, second), first + second)
    assert gpu.launches[-1] == ("public", 7)


def test_a_captured_replay_keeps_its_constants_alive(as_add, gpu, monkeypatch):
    as_add(with_a_constant)
    add(*torch.randn(2, 12))
    monkeypatch.setattr(graphs, "_kept", {})
    monkeypatch.setattr(graphs, "is_capturing", lambda _: True)
    add(*torch.randn(2, 12))
    assert [x.data_ptr() for held in graphs._kept.values() for x in held] == [ZEROS[2:].data_ptr()]


def test_a_kernel_that_fails_while_it_is_recorded_is_retired(as_add, gpu, monkeypatch):
    def failing(call):
        raise KernelFailure("cannot be started")

    as_add(failing)
    monkeypatch.setitem(dispatch._CANDIDATES, "cpu", ("triton",))
    first, second = torch.randn(2, 8)
    with mock.patch.object(dispatch.choice, "forced", None), pytest.warns(RuntimeWarning, match="cannot be started"):
        assert torch.equal(add(first, second), first + second)
    assert launch.listener.on_launch is None and not torch.overrides.has_torch_function((first,))


def test_buffers_share_space_only_when_their_lives_do_not_meet():
    draw = random.Random(0)
    lives = {}
    for _ in range(200):
        first = draw.randrange(100)
        lives[Buffer(torch.empty(draw.randrange(1, 3000), dtype=torch.uint8))] = first, first + draw.randrange(5)
    offsets, size = replay.offsets_in_workspace(lives)
    spans = {x: (offset, offset + x.nbytes) for x, offset in offsets.items()}
    for time in range(105):
        live = sorted(spans[x] for x, (first, last) in lives.items() if first <= time <= last)
        assert all(a[1] <= b[0] for a, b in zip(live, [*live[1:], (size,)], strict=False))
    assert size < sum(x.nbytes for x in lives) / 5 and not any(offset % 16 for offset in offsets.values())
