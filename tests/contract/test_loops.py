"""Loops and trees that users write in Python: they are right, and each step is computed about once."""

import math

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.states import keeping
from tests.contract.harness import kets
from tests.dropin.cases import assert_close


def unitary(*shape):
    return torch.linalg.qr(kets(*shape, shape[-1])).Q


def dense(rho):
    return ql.DensityMatrix.from_dense(rho)


def outer(x):
    x = x / x.norm(dim=-1, keepdim=True)
    return x[..., None] * x[..., None, :].conj()


def kron(a, b):
    return (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-4, -3).flatten(-2)


def traced(rho, dims, keep):
    return torch.einsum(
        "...ajbj->...ab" if keep == 0 else "...jajb->...ab", rho.unflatten(-1, dims).unflatten(-3, dims)
    )


def assert_same(ours, formula, *tensors):
    results = []
    for function, dtype in (ours, torch.complex64), (formula, torch.complex128):
        leaves = [x.to(dtype).detach().requires_grad_() for x in tensors]
        found = function(*leaves).real
        weights = torch.arange(found.numel()).square().sin().view_as(found)
        results.append([found, *torch.autograd.grad((found * weights).sum(), leaves)])
    assert_close(*results)


@pytest.mark.parametrize("reads_each_step", [False, True])
def test_the_work_of_a_loop_grows_with_its_length_and_no_faster(reads_each_step):
    kraus, vectors = unitary(12)[:, :6].reshape(2, 6, 6), kets(9, 6)

    def loop(steps):
        history = [F.mix(kets(5, 8, 6))]
        for _ in range(steps):
            history.append(F.apply_channel(history[-1], kraus))
            if reads_each_step:
                F.measure(history[-1], vectors)
        return F.measure(F.stack(history), vectors)

    assert len(ql.explain(loop, 28)) < 2.5 * len(ql.explain(loop, 14))


def test_a_tree_of_unitaries_and_partial_traces():
    def ours(state, gates):
        for level in gates.split([4, 2, 1]):
            state = F.partial_trace(F.evolve(F.tensor_product(state[:, 0::2], state[:, 1::2]), level), (3, 3), 0)
        return F.measure(state[:, 0])

    def formula(state, gates):
        pairs = (state[:, 0::2, :, None] * state[:, 1::2, None]).flatten(-2)
        state = traced(outer((gates[:4] @ pairs[..., None])[..., 0]), (3, 3), 0)
        for level in gates[4:].split([2, 1]):
            state = traced(level @ kron(state[:, 0::2], state[:, 1::2]) @ level.mH, (3, 3), 0)
        return state[:, 0].diagonal(0, -2, -1)

    assert_same(ours, formula, kets(37, 8, 3), unitary(7, 9))


@pytest.mark.parametrize("memory", [0, 1])
def test_a_memory_that_meets_fresh_kets_in_every_step(memory):
    dims, order = ((5, 4), (4, 5))[memory], slice(None, None, 1 - 2 * memory)

    def ours(start, inputs, gate):
        state, found = F.mix(start), []
        for ket in inputs.unbind(1):
            joint = F.evolve(F.tensor_product(*[state, ket, ket][order]), gate)
            found.append(F.measure(F.partial_trace(joint, dims, 1 - memory)))
            state = F.partial_trace(joint, dims, memory)
        return torch.stack(found)

    def formula(start, inputs, gate):
        state, found = outer(start).mean(-3), []
        for ket in outer(inputs).unbind(1):
            joint = gate @ kron(*[state, kron(ket, ket)][order]) @ gate.mH
            found.append(traced(joint, dims, 1 - memory).diagonal(0, -2, -1))
            state = traced(joint, dims, memory)
        return torch.stack(found)

    assert_same(ours, formula, kets(33, 7, 5), kets(33, 9, 2), unitary(20))


def test_an_overlap_of_pairs_goes_back_through_the_maps_of_either_side():
    def ours(x, y, gate, blank):
        decoded = 0.9 * F.evolve(F.tensor_product(F.mix(y), blank), gate) + 0.1 * F.mix(x[:, None])
        return torch.stack([F.overlap(x, decoded), F.overlap(decoded, x)])

    def formula(x, y, gate, blank):
        decoded = 0.9 * gate @ kron(outer(y).mean(-3), outer(blank)) @ gate.mH + 0.1 * outer(x)
        return (outer(x).mT * decoded).sum((-2, -1)).expand(2, -1)

    tensors = kets(40, 48), kets(40, 24, 12), unitary(48), kets(4)
    assert_same(ours, formula, *tensors)
    sizes = [
        torch.Size(step.sizes.values()).numel() for step in ql.explain(ours, *tensors) if step.operation == "matmul"
    ]
    assert max(sizes) <= 40 * 48 * 48  # the gate meets one ket of each pair, and not 24


def test_a_loop_of_lindblad_steps_equals_steps_that_share_nothing():
    def loop(start, hamiltonian, jumps, share):
        history = [start]
        for _ in range(40):
            history.append(F.lindblad_step(history[-1], hamiltonian if share else hamiltonian + 0, jumps, 0.05))
        return F.measure(F.stack(history[1:]))

    assert_same(lambda *xs: loop(*xs, True), lambda *xs: loop(*xs, False), kets(6, 4), kets(4, 4), kets(2, 4, 4) / 3)


def test_a_loop_of_lindblad_steps_follows_operators_that_change_on_the_way():
    hamiltonian, jumps, rho = kets(3, 3), kets(1, 3, 3), F.mix(kets(20, 5, 3))
    for _ in range(4):
        rho = F.lindblad_step(rho, hamiltonian, jumps, 0.1)
    hamiltonian.numpy()[0, 0] += 3  # torch counts no change
    for step_size in (0.1, 0.3):
        expected = F.lindblad_step(dense(rho.to_dense()), hamiltonian, jumps, step_size)
        rho = F.lindblad_step(rho, hamiltonian, jumps, step_size)
        assert_close(rho.to_dense(), expected.to_dense())


@pytest.mark.parametrize("jumps", [0, 1])
def test_a_lindblad_step_entangles_a_product(jumps):
    stepped = F.lindblad_step(F.tensor_product(kets(4), kets(4)), kets(16, 16), kets(jumps, 16, 16), 0.5)
    rho, sigma = F.partial_trace(stepped, (4, 4), 0), F.mix(kets(3, 4))
    assert_close(F.fidelity(rho, sigma), F.fidelity(dense(rho.to_dense()), sigma))


def test_a_state_of_no_kets_has_a_gradient():
    rows = kets(2, 0, 3).cdouble().requires_grad_()
    pairs = ql.runtime.tensors.parts(rows)
    assert torch.autograd.grad(pairs, rows, torch.zeros((), dtype=pairs.dtype).expand_as(pairs))[0].shape == rows.shape


def test_a_pulse_that_is_written_into_the_hamiltonian_gets_the_gradient_of_each_step():
    def population(pulse, copies):
        hamiltonian, jumps, state = torch.eye(2).cfloat(), torch.tensor([[[0, 0.3], [0, 0]]]), torch.eye(2)[0]
        for strength in pulse:
            hamiltonian[0, 1] = hamiltonian[1, 0] = strength
            state = F.lindblad_step(state, hamiltonian.clone() if copies else hamiltonian, jumps, 0.3)
        return F.measure(state)[1]

    pulse = torch.full((4,), 0.5, requires_grad=True)
    assert_close(*[torch.autograd.grad(population(pulse, copies), pulse) for copies in (False, True)])


def test_a_lindblad_layer_follows_the_jumps_of_a_subclass():
    class Driven(ql.Lindblad):
        jumps = property(lambda self: self.rate * super().jumps)

    layer, rho = Driven(3, 1), F.mix(kets(5, 3))
    for layer.rate in (0.0, 3.0):
        expected, rho = layer(dense(rho.to_dense())), layer(rho)
        assert_close(rho.to_dense(), expected.to_dense())


@pytest.mark.parametrize("factors", [(256.0,), (100.0, 100.0), (8.0, 8.0, 8.0)])
def test_a_loop_that_is_rescaled_by_numbers_stays_in_range(factors):
    rho, kraus = ql.DensityMatrix.from_state(kets(4)), unitary(1, 4) / math.prod(factors) ** 0.5
    for _ in range(100):
        rho = math.prod(factors, start=F.apply_channel(rho, kraus))
    torch.testing.assert_close(rho.trace(), torch.tensor(1.0), rtol=1e-4, atol=0)


def test_earlier_reads_do_not_bring_a_masked_nan_into_the_gradients():
    x, kraus, mask = kets(4, 5, 3), kets(2, 3, 3).requires_grad_(), torch.arange(5) < 3
    x[:, 3:] = torch.nan
    tokens = F.apply_channel(x, kraus)
    for _ in range(4):
        tokens.to_dense()
    found, expected = [F.measure(F.mix(rho, mask=mask))[:, 0].sum() for rho in (tokens, F.apply_channel(x, kraus))]
    assert_close(torch.autograd.grad(found, kraus), torch.autograd.grad(expected, kraus))


def test_the_only_token_may_be_a_masked_nan():
    x = torch.full((1, 1, 2), torch.nan)
    for tokens in F.tensor_product(x, x), dense(x[..., None] * x):
        assert not F.measure(F.mix(tokens, mask=torch.tensor([[False]]))).any()


@pytest.mark.parametrize("join", [lambda last: F.stack([last[0], last[1]]), lambda last: F.cat([last[:1], last[1:]])])
def test_streams_that_are_batched_anew_keep_their_small_populations(join):
    kraus = torch.tensor([[0.999, 0.1], [0.001, 0.9]]).sqrt().diag_embed()[:, None]
    turn, symbols = unitary(2), (torch.arange(30) >= 10).long().expand(2, -1)
    start, kraus = dense(torch.eye(2) / 2), turn @ kraus.cfloat() @ turn.mH
    last = F.observe(start, kraus, symbols[:, :10])[1]
    assert_close(F.observe(join(last), kraus, symbols[:, 10:])[0], F.observe(start, kraus, symbols)[0][:, 10:])


DAMPING = torch.tensor([[[1, 0], [0, 0.99]], [[0, 0.01], [0, 0]]], dtype=torch.float64).sqrt()


def noisy_circuit(state, gates, after_each=lambda rho: None):
    """A gate on two of three qubits and then noise on one of them, for each of the gates."""
    for step, gate in enumerate(gates):
        state = F.evolve(state, gate, dims=(2, 2, 2), on=(step % 3, (step + 1) % 3))
        state = F.apply_channel(state, DAMPING.to(gate.dtype), dims=(2, 2, 2), on=step % 3)
        after_each(state)
    return state


@pytest.fixture
def folding(monkeypatch):
    """Long runs of channels are folded for a batch of any size."""
    monkeypatch.setattr(keeping, "_FEWEST_ENTRIES", 0)


@pytest.mark.parametrize("reader", ["measure", "to_dense", "masked"])
def test_a_deep_noisy_circuit(folding, reader):
    mask, vectors = torch.arange(60).view(20, 3) % 4 > 0, kets(2, 8)

    def ours(x, gates):
        rho = noisy_circuit(F.mix(x[..., None, :]), gates)
        rho = F.mix(rho, mask=mask) if reader == "masked" else rho
        return rho.to_dense() if reader == "to_dense" else F.measure(rho, vectors)

    def formula(x, gates):
        rho = outer(x)
        for step, gate in enumerate(gates):
            order = torch.arange(8).view(2, 2, 2).permute([(step + i) % 3 for i in range(3)]).flatten().argsort()
            for kraus in gate[None], kron(DAMPING, torch.eye(2)).to(gate.dtype):
                whole = kron(kraus, torch.eye(2))[:, order][:, :, order]
                rho = (whole @ rho[..., None, :, :] @ whole.mH).sum(-3)
        if reader == "masked":
            rho = (rho * mask[..., None, None]).sum(1)
            rho = rho / torch.einsum("bii->b", rho)[:, None, None]
        return rho if reader == "to_dense" else torch.einsum("...ij,gji->...g", rho, outer(vectors.cdouble()))

    assert_same(ours, formula, kets(20, 3, 8), unitary(40, 4))


def test_a_reader_goes_back_through_a_deep_circuit_so_that_no_gate_meets_the_batch():
    x, gates, vectors = kets(50000, 1, 8), unitary(50, 4), kets(2, 8)
    rho = noisy_circuit(F.mix(x), gates)
    for _ in range(3):
        assert 0 < sum(math.prod(step.sizes.values()) >= len(x) for step in ql.explain(F.measure, rho, vectors)) < 10


@pytest.mark.parametrize("look", [lambda rho: rho.detach(), lambda rho: F.partial_trace(rho, (2, 4), 0)])
def test_a_deep_circuit_that_is_watched_on_the_way_takes_linear_work(folding, look):
    def loop(steps):
        noisy_circuit(F.mix(kets(5, 9, 8)), unitary(steps, 4), lambda rho: F.measure(look(rho)))

    assert len(ql.explain(loop, 48)) < 2 * len(ql.explain(loop, 24))


def test_a_deep_run_of_channels_that_amplify_what_the_state_lacks_stays_finite():
    rho = dense(torch.diag(torch.tensor([1.0, 0.0])).repeat(5000, 1, 1))
    for _ in range(150):
        rho = F.apply_channel(rho, torch.diag(torch.tensor([1.0, 1.5]))[None])
    assert_close(F.measure(rho, torch.ones(1, 2)), torch.full((5000, 1), 0.5))


def test_a_deep_run_of_channels_that_damp_a_large_state_keeps_it():
    rho = dense(1e30 * torch.eye(2).repeat(50000, 1, 1))
    for _ in range(76):
        rho = F.apply_channel(rho, 0.5 * torch.eye(2)[None])
    assert_close(F.measure(rho, torch.ones(1, 2)) * 4.0**38 / 1e30 * 4.0**38, torch.ones(50000, 1))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("look", [lambda rho: rho, lambda rho: F.partial_trace(rho, (2, 4), 0)])
def test_the_steps_of_a_deep_circuit_can_be_read_afterwards_with_short_plans(folding, look, order):
    x, gates, found, steps = kets(5, 9, 8), unitary(45, 4), [], []
    noisy_circuit(F.mix(x), gates, lambda rho: found.append(F.measure(look(rho))))
    noisy_circuit(F.mix(x), gates, steps.append)
    pairs = list(zip(steps, found, strict=True))[::order]
    for rho, expected in pairs[::3]:
        assert_close(F.measure(look(rho)), expected)
    shallow = len(ql.explain(lambda: F.measure(look(noisy_circuit(F.mix(x), gates[:15])))))
    stages = ql.explain(lambda: [assert_close(F.measure(look(rho)), expected) for rho, expected in pairs])
    assert len(stages) < shallow * len(pairs)


def test_the_state_of_a_deep_circuit_can_be_saved_and_compiled(folding, tmp_path):
    rho = noisy_circuit(F.mix(kets(5, 9, 8)), unitary(20, 4))
    torch.save(rho, tmp_path / "state.pt")
    found = torch.compile(F.measure, backend="aot_eager", fullgraph=True)(torch.load(tmp_path / "state.pt"))
    assert_close(found, F.measure(rho))


@pytest.mark.parametrize("count", [40, 41])
def test_the_last_step_of_a_loop_still_gives_the_kets_that_it_counts(count):
    start = rho = F.mix(F.tensor_product(kets(2, 20, 4), kets(2, 20, 4)))
    for gate in unitary(count, 4):
        rho = F.evolve(rho, gate, dims=(4, 4), on=0)
    assert_close(F.entropy(F.evolve(rho, unitary(16), dims=(4, 4), on=(0, 1))), F.entropy(start))


def test_many_lindblad_steps_of_a_state_with_a_fresh_subsystem():
    joint, operators = F.tensor_product(F.mix(kets(2, 9, 8)), kets(2)), (kets(16, 16), kets(1, 16, 16) / 4, 0.1, 70)
    expected = F.measure(F.lindblad_step(dense(joint.to_dense()), *operators))
    assert_close(F.measure(F.lindblad_step(joint, *operators)), expected)
