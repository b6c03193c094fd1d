"""`circuit` and `Circuit` against gates that are applied one at a time in double precision."""

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from qlayers.ops.circuit.circuit import CIRCUIT
from qlayers.runtime import self_check
from qlayers.runtime.programs import run
from tests.circuits import textbook
from tests.circuits.textbook import random_gates
from tests.contract.conftest import poisoned_buffers  # noqa: F401
from tests.contract.harness import agree, evaluate, kets
from tests.contract.kinds import gated
from tests.contract.textbook import kron


def check(gates, qubits, *angles, start=None, **settings):
    def calling(function):
        if start is None:
            return lambda *angles: function(gates, *angles, num_qubits=qubits)
        return lambda start, *angles: function(gates, *angles, start=start, num_qubits=qubits)

    inputs = angles if start is None else (start, *angles)
    return agree(calling(F.circuit), calling(textbook.circuit), *inputs, **settings)


def layer_of(name, qubits, first=0):
    return [(name, (wire,), first + wire) for wire in range(qubits)]


@pytest.mark.parametrize(
    ("qubits", "batch", "count", "has_start"), [(1, 3, 8, False), (3, 9, 24, True), (6, 2, 24, False)], ids=str
)
def test_random_gates(device, qubits, batch, count, has_start):
    gates, start = (
        layer_of("ry", qubits) + random_gates(qubits, count, 9),
        kets(batch, 2**qubits) if has_start else None,
    )
    check(gates, qubits, torch.randn(batch, 6), torch.randn(3), start=start, device=device)


@pytest.mark.parametrize("has_start", [False, True])
def test_a_ket_that_fills_several_blocks_on_a_gpu(device, has_start):
    ring = [("cnot", (wire, (wire + 1) % 13)) for wire in range(13)]
    gates = [*layer_of("rx", 10), *ring, ("cry", (0, 12), 11), ("rzz", (1, 12), 3), ("cz", (2, 0)), ("ry", (1,), 12)]
    check(gates, 13, torch.randn(1, 10), torch.randn(3), start=kets(1, 2**13) if has_start else None, device=device)


def test_a_control_that_no_gate_has_touched_is_zero(device):
    gates = [("crx", (0, 5), 0), ("h", (5,)), ("cz", (1, 5)), ("cry", (5, 0), 1), ("crz", (0, 5), 0)]
    check(gates, 7, torch.randn(2, 2), device=device)


def test_no_gates_no_angles_and_idle_wires(device):
    with torch.device(device):
        found = F.circuit([], num_qubits=2), F.circuit([("x", (1,))], num_qubits=3), F.circuit([("y", (1,))])
    expected = [1, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0, 0], [0, 1j, 0, 0]
    assert [ket.tolist() for ket in found] == list(expected)
    with torch.device("meta"), ql.use_backend("reference"):
        assert F.circuit([("h", (0,))]).is_meta


@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
@pytest.mark.parametrize(
    ("shapes", "start"),
    [
        ([(4,)], None),
        ([(4,)], (5, 8)),
        ([(2, 3, 4)], (8,)),
        ([(2,), (5, 2), (2,)], None),
        ([(5, 2), (1, 2), (5, 2)], (5, 8)),
        ([(3, 1, 2), (5, 2)], (2, 1, 1, 8)),
        ([(1, 1, 2), (1, 2)], None),
        ([(1, 1, 4)], (3, 8)),
        ([(0, 2), (2,)], None),
        ([(5, 0), (4,)], None),
    ],
    ids=str,
)
def test_batch_axes_broadcast_and_slots_count_through_the_tensors(device, shapes, start):
    gates = layer_of("ry", 3, 1) + random_gates(3, 30, sum(shape[-1] for shape in shapes))
    check(gates, 3, *map(torch.randn, shapes), start=start and kets(*start), device=device)


@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
@pytest.mark.parametrize("create_graph", [False, True])
def test_angles_that_no_gate_reads_get_no_gradient(device, create_graph):
    angles = torch.randn(3, 2, device=device, requires_grad=True), torch.randn(2, device=device, requires_grad=True)
    found = F.circuit([("h", (0,))], *angles)
    assert found.shape == (3, 2)
    assert not any(x.any() for x in torch.autograd.grad(found.real.sum(), angles, create_graph=create_graph))


def test_a_start_of_any_length_or_kind():
    gates, angles = random_gates(3, 20, 2), torch.randn(2)
    check(gates, 3, angles, start=kets(4, 8) * torch.tensor([1e-25, 1, 0, 1e25])[:, None])
    check(gates, 3, angles, start=torch.randn(4, 8))
    check(gates, 3, angles, start=kets(8, 4).T.conj())
    for build, written_out, inputs in [
        (F.tensor_product, kron, (kets(5, 2), kets(4))),
        (F.entangle, gated, (kets(5, 2), kets(5, 4), kets(2, 4))),
    ]:
        agree(
            lambda *xs, build=build: F.circuit(gates, xs[0], start=build(*xs[1:])),
            lambda *xs, written_out=written_out: textbook.circuit(gates, xs[0], start=written_out(*xs[1:])),
            angles,
            *inputs,
        )


@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_large_angles(device):
    check(layer_of("ry", 4) + random_gates(4, 40, 8), 4, 3e3 * torch.randn(3, 4), 3e4 * torch.randn(4), device=device)


def test_nan_stays_in_its_sample(device):
    gates, angles = layer_of("ry", 2) + random_gates(2, 5, 2), torch.randn(9, 2)
    spoilt = angles.index_fill(0, torch.tensor([4]), torch.nan)
    expected, upstream = evaluate(lambda x: F.circuit(gates, x), [angles], device=device)
    for found, clean in zip(
        evaluate(lambda x: F.circuit(gates, x), [spoilt], upstream, device)[0], expected, strict=True
    ):
        assert found[4].isnan().all()
        assert torch.equal(found[:4], clean[:4]) and torch.equal(found[5:], clean[5:])


RING = [("cnot", (wire, (wire + 1) % 4)) for wire in range(4)]
DEEP = {
    "random": random_gates(4, 1000, 60),
    "wider": random_gates(9, 1000, 60),
    # Here the same rounding comes again and again.
    "fixed": [*layer_of("ry", 4), *layer_of("rx", 4, 20), *([("h", (wire,)) for wire in range(4)] + RING) * 125],
    "uploads": [*layer_of("rx", 4, 20), *(layer_of("ry", 4) + RING) * 125],
}


@pytest.mark.parametrize("backend", ["native", "triton"][: 1 + torch.cuda.is_available()], indirect=True)
@pytest.mark.parametrize("kind", DEEP)
def test_a_thousand_gates_stay_within_the_bound(device, kind):
    batch = 1 if kind == "wider" else 16
    inputs = torch.randn(batch, 20), torch.randn(40)
    found, upstream = evaluate(lambda *xs: F.circuit(DEEP[kind], *xs), inputs, device=device)
    with ql.use_backend("reference"):
        exact, _ = evaluate(lambda *xs: F.circuit(DEEP[kind], *xs), [x.double() for x in inputs], upstream)
    for ours, theirs in zip(found, exact, strict=True):
        assert ((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all()


def test_only_the_result_is_kept_for_the_backward_pass():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), lambda x: x):
        ql.Circuit(8, 50)(torch.randn(4, 8))
    assert 0 <= sum(saved) - (4 * 256 * 8 + 4 * 8 * 4 + 50 * 8 * 3 * 4) <= 128  # the rest aligns the workspace


@pytest.mark.parametrize(("first", "autocast"), [("ry", False), ("ry", True), ("rx", False), (None, False)])
def test_many_samples_meet_deep_shared_gates_as_one_matrix(first, autocast):
    tail = [(name, wires, *[slot + 5 for slot in slots]) for name, wires, *slots in random_gates(5, 200, 4)]
    gates = [*(layer_of(first, 5) if first else []), ("cnot", (0, 1)), *tail]
    angles, start = (torch.randn(*[500] * bool(first), 5), torch.randn(4)), None if first else kets(500, 32)
    assert 32 in [step.sizes.get("batch") for step in ql.explain(F.circuit, gates, *angles, start=start)]
    inputs = [*angles, start]
    with torch.autocast("cpu", torch.bfloat16, autocast):  # which must not reach that product
        found, upstream = evaluate(lambda *xs: F.circuit(gates, *xs[:2], start=xs[2]), inputs)
    wide = [x if x is None else x.to(torch.promote_types(x.dtype, torch.float64)) for x in inputs]
    exact, _ = evaluate(lambda *xs: textbook.circuit(gates, *xs[:2], start=xs[2], num_qubits=5), wide, upstream)
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_gates_may_hold_lists_and_may_change_between_calls():
    gates, angles = [["ry", [0], 0], ("cnot", [0, 1])], torch.randn(3, 1)
    for _ in range(2):
        torch.testing.assert_close(F.circuit(gates, angles), textbook.circuit(gates, angles, num_qubits=2))
        gates[1][1].reverse()


def test_a_kernel_is_checked_once_for_any_gates(monkeypatch, forgetful):
    """As it is on a GPU, before its first use."""
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(self_check, "_passed", set())
    with ql.use_backend("native"):
        for slots in (1, 2, 3):
            F.circuit(random_gates(3, 9, slots, seed=slots), torch.randn(2, slots), num_qubits=3)
        F.pauli_expectations(F.circuit([("h", (0,))]), "x")
    assert sum(key[0].name in ("circuit", "pauli_expectations") for key in self_check._passed) == 3


def test_second_derivatives_and_forward_mode():
    gates = layer_of("ry", 3) + random_gates(3, 16, 5)
    inputs = torch.randn(2, 3).double(), torch.randn(2).double(), kets(2, 8).cdouble()

    def function(own, shared, start):
        return F.pauli_expectations(F.circuit(gates, own, shared, start=start), "xyz")

    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_its_kets_go_into_the_rest_of_the_library():
    words = ql.Circuit(3, 2)(torch.randn(2, 5, 3))
    expected = words.abs().square().mean(1)
    torch.testing.assert_close(F.measure(F.mix(words), torch.eye(8)), expected)


def test_a_cast_to_half_precision_reaches_the_readout():
    net, x = nn.Sequential(ql.Circuit(3, 2), ql.PauliReadout(), nn.Linear(3, 2)), torch.randn(5, 3)
    expected = net(x)
    torch.testing.assert_close(net.bfloat16()(x.bfloat16()).float(), expected, rtol=0, atol=0.05)
    assert net.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize(
    ("gate", "error", "cause"),
    [
        (("u3", (0,)), ValueError, "unknown"),
        (("h", (2,)), ValueError, "wire out of range"),
        (("h", (-1,)), ValueError, "wire out of range"),
        (("cnot", (1, 1)), ValueError, "repeats a wire"),
        (("cnot", (1,)), ValueError, "2 wires"),
        (("ry", (0,), 3), ValueError, "slot out of range"),
        (("ry", (0,), -1), ValueError, "slot out of range"),
        (("ry", (0,)), ValueError, "needs a slot"),
        (("h", (0,), 0), ValueError, "no slot"),
        (("ry", (0,), 0.5), TypeError, "must be an int"),
        (("h", (0.5,)), TypeError, "must be an int"),
        (("h", 0), TypeError, "tuple"),
        ("h", TypeError, "tuple"),
    ],
    ids=str,
)
def test_a_bad_gate_is_named(gate, error, cause):
    with pytest.raises(error, match=cause) as caught:
        F.circuit([("x", (0,)), gate], torch.randn(4, 3), num_qubits=2)
    assert f"gates[1] = {gate!r}" in str(caught.value)


MISTAKES = {
    "power of two": lambda: F.circuit([("h", (0,))], start=kets(6)),
    "at most 28": lambda: F.circuit([("h", (0,))], num_qubits=29),
    "at most 28 qubits": lambda: F.circuit([("h", (10**9,))]),
    "must be at most 28, got 40": lambda: F.circuit([], start=F.tensor_product(*kets(40, 2))),
    "num_qubits must be at most": lambda: ql.Circuit(10**9, 1),
    "start has 2 qubits": lambda: F.circuit([], start=kets(4), num_qubits=3),
    "pure state": lambda: F.circuit([], start=F.mix(kets(3, 4))),
    "must be real": lambda: F.circuit([], kets(4)),
    "broadcast": lambda: F.circuit([], torch.randn(2, 1), torch.randn(3, 1)),
    "double precision": lambda: F.circuit([], torch.randn(1), start=kets(2).cdouble()),
    "list of gates": lambda: F.circuit(torch.randn(3), [("h", (0,))]),
    "one feature for each qubit": lambda: ql.Circuit(3, 1)(torch.randn(2, 4)),
    "each of the 2 layers": lambda: ql.Circuit(3, 2, ranges=[1]),
    "multiple of num_qubits": lambda: ql.Circuit(3, 2, ranges=[1, 3]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_mistakes(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        MISTAKES[cause]()


@pytest.mark.parametrize("text", ["ry 2 a0", "ry 0 a3", "ry 0 s0", "ry -1 a0", "ry 0 a-1", "cnot 0 0", "ry 0", "u 0"])
def test_the_operation_refuses_gates_that_its_kernel_would_misread(text):
    with pytest.raises(ValueError, match="qlayers::circuit needs"):
        run(CIRCUIT, kets(0, 4), torch.randn(2, 3), None, None, text)
