"""Checks of values on a device. CUDA and MPS raise for a long message even if the condition holds."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from qlayers import _torch
from qlayers import functional as F
from qlayers.runtime import checks

LONGEST = 249  # bytes


class Asserts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._assert_async.msg:
            self.seen.append(args)
        return operator(*args, **(kwargs or {}))


def message_of(call):
    with Asserts() as asserts:
        call()
    return max([message for _, message in asserts.seen], key=len)


@pytest.mark.parametrize("tail", ["word " * 99, "ρ" * 200, "xρ " * 99, "x" * 237])
def test_a_long_message_is_cut_and_keeps_its_cause(tail):
    message = message_of(lambda: checks.forbid(torch.empty(3, dtype=torch.bool, device="meta"), f"x is no good {tail}"))
    assert message.startswith("x is no good") and len(message.encode()) <= LONGEST


def test_a_message_that_fits_is_whole():
    message = "x" * LONGEST
    assert message_of(lambda: checks.forbid(torch.tensor(False), message)) == message


def test_square_kets_are_checked_with_the_cause_and_the_cure():
    message = message_of(lambda: F.superpose(torch.empty(3, 8, 8, dtype=torch.complex64, device="meta")))
    assert len(message.encode()) <= LONGEST and "from_dense" in message and not message.endswith("...")


def test_a_compiled_graph_holds_each_bounded_message():
    def function(x):
        checks.forbid(x < 0, "negative " * 99)
        checks.forbid(x > 1, "large " * 99)
        return x + 1

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for value, cause in [(-1.0, "negative"), (2.0, "large")]:
        with pytest.raises(RuntimeError, match=cause) as failure:
            compiled(torch.tensor([value]))
        assert len(str(failure.value)) <= LONGEST


@pytest.mark.parametrize(("has_kernel", "device"), [(True, "mps"), (False, "cpu")])
def test_the_cpu_checks_for_an_mps_that_cannot(monkeypatch, has_kernel, device):
    monkeypatch.setattr(_torch, "_MPS_ASSERTS", has_kernel)
    with FakeTensorMode(), Asserts() as asserts:
        _torch.assert_async(torch.empty((), dtype=torch.bool, device="mps"), "no good")
    assert [condition.device.type for condition, _ in asserts.seen] == [device]
