"""Factors, products, conditioning and gates on subsystems, on each of their routes."""

import functools
import math

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import agree, evaluate, kets, ragged_mask
from tests.contract.kinds import dense, hermitian_part, positive, projector
from tests.contract.test_toolbox import channel, conditioned, textbook_conditioned, trace_of_product
from tests.functional.test_gradients import check_derivatives
from tests.records import check, make

factors, matrices = ql.DensityMatrix.from_factors, ql.DensityMatrix.from_dense


def outer_sum(rows):
    return textbook.complex_(rows.mT @ rows.conj())


def operations(function, *inputs):
    return [step.operation for step in ql.explain(function, *inputs)]


@pytest.mark.parametrize("draw", [kets, torch.randn])
def test_factors_keep_their_lengths(draw):
    agree(lambda x: factors(x).to_dense(), outer_sum, 3 * draw(2, 3, 4))
    check_derivatives(lambda x: F.purity(factors(x)), draw(2, 3, 4) * torch.tensor([[1], [0], [1]]))
    torch.testing.assert_close(factors(torch.eye(4) / 4).trace(), torch.tensor(0.25))  # it looks like a state


# A state in each lane, with some lanes idle; row by row; and one state against several.
@pytest.mark.parametrize("shape", [(21, 1, 3, 7, 9), (3, 1, 6, 7, 70), (18, 3, 2, 3, 17)], ids=str)
@pytest.mark.parametrize("draw", [kets, torch.randn])
@pytest.mark.parametrize("algebra", ["mixture_overlap", "mixture_product_diagonal"], indirect=True)
def test_overlaps_and_diagonals_of_mixtures(shape, draw, algebra):
    batch, others, ours, theirs, dim = shape
    x, y = draw(batch, 1, ours, dim), draw(batch, others, theirs, dim)
    weights, mask = torch.rand(y.shape[:-1]) + 0.1, ragged_mask(*y.shape[:-1])
    x[0, 0, 0] = 0

    def both(rho, sigma):
        return F.product(rho, sigma, True) + F.overlap(sigma, rho)[..., None]

    def expected(rho, sigma):
        return (rho * sigma.mT).sum(-1) + trace_of_product(rho, sigma)[..., None]

    def mixed(x, y, weights):
        return both(F.mix(x, "norm"), F.mix(y, weights, mask))

    assert algebra in operations(mixed, x, y, weights)
    agree(lambda x, y: both(factors(x), factors(y)), lambda x, y: expected(outer_sum(x), outer_sum(y)), x, y)
    agree(mixed, lambda x, y, w: expected(textbook.mix(x, "norm"), textbook.mix(y, w, mask)), x, y, weights)
    clean, upstream = evaluate(mixed, [x, y, weights])
    for length in (2.0**-100, 2.0**100):
        torch.testing.assert_close(mixed(x, y * length, weights), clean[0])
    y[~mask] = weights[~mask] = torch.nan
    assert all(map(torch.equal, evaluate(mixed, [x, y, weights], upstream)[0], clean))


@pytest.mark.parametrize("name", ["mixture_overlap", "mixture_product_diagonal"])
def test_many_kets_meet_by_the_blocked_product(name):
    check(*make(name, 1, 3, 20, 1100))


@pytest.mark.parametrize("name", ["mixture_overlap", "mixture_product_diagonal"])
def test_real_kets_meet_on_every_back_end(device, name):
    record, operands, options = make(name, 1, 17, 35, 4)
    check(record, [x.real.contiguous() if x.is_complex() else x for x in operands], options, device=device)


STATES = {
    "real": (lambda x: F.mix(x.real, "norm"), lambda x: textbook.mix(x.real, "norm")),
    "real factors": (lambda x: factors(x.real[..., :2, :]), lambda x: outer_sum(x.real[..., :2, :])),
    "dense": (matrices, hermitian_part),
}


@pytest.mark.parametrize("other", STATES)
@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("batch", [(2, 3), (3,)])
def test_products_of_real_and_dense_states(name, other, batch):
    (first, rho), (second, sigma) = STATES[name], STATES[other]
    inputs = kets(2, 3, 5, 5), kets(*batch, 5, 5)
    agree(lambda x, y: F.product(first(x), second(y)), lambda x, y: rho(x) @ sigma(y), *inputs)
    agree(lambda x, y: F.product(first(x), second(y), True), lambda x, y: (rho(x) * sigma(y).mT).sum(-1), *inputs)


def in_full(operator, dims, on):
    """The matrix on the whole space, entry by entry."""
    digits = torch.cartesian_prod(*map(torch.arange, dims))

    def number(positions):
        return functools.reduce(lambda total, i: total * dims[i] + digits[:, i], positions, 0 * digits[:, 0])

    own, rest = number(on), number([i for i in range(len(dims)) if i not in on])
    return operator[..., own[:, None], own] * (rest[:, None] == rest)


@pytest.mark.parametrize("on", [(0,), (4,), (2, 1), (3, 0), (4, 0, 1), (0, 4, 2), (3, 1, 2), ()], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_gates_and_channels_act_on_their_subsystems(on, batch):
    dims = (2, 3, 2, 3, 2) if len(on) == 3 else (2, 3, 2, 1, 2)
    dim, side = math.prod(dims), math.prod(dims[i] for i in on)
    gate, kraus = kets(*batch, side, side), kets(*batch, 2, side, side)

    def expected(rho, kraus):
        return channel(rho, in_full(kraus, dims, on))

    agree(
        lambda x, gate: F.evolve(x, gate, dims=dims, on=on),
        lambda x, gate: (in_full(gate, dims, on) @ x[..., None])[..., 0],
        kets(2, 3, dim),
        gate,
    )
    for build, written_out, x in ((F.mix, textbook.mix, kets(2, 1, 2, dim)), (*STATES["dense"], positive(2, 1, dim))):
        agree(
            lambda x, kraus, build=build: F.apply_channel(build(x), kraus, dims=dims, on=on).to_dense(),
            lambda x, kraus, written_out=written_out: expected(written_out(x), kraus),
            x,
            kraus,
        )


@pytest.mark.parametrize("as_state", [lambda x: x, lambda x: matrices(dense(x))])
def test_a_channel_may_change_the_dimension_of_its_subsystems(as_state):
    x, discard = kets(3, 24), torch.eye(3)[:, None]
    found = F.apply_channel(as_state(x), discard, dims=(2, 3, 4), on=1)
    torch.testing.assert_close(found.to_dense(), F.partial_trace(x, (2, 3, 4), [0, 2]).to_dense())
    kraus, turned = kets(2, 5, 8), x.view(3, 2, 3, 4).permute(0, 3, 1, 2).flatten(1)
    expected = F.apply_channel(turned, torch.kron(kraus, torch.eye(3)[None])).to_dense()
    torch.testing.assert_close(F.apply_channel(as_state(x), kraus, dims=(2, 3, 4), on=(2, 0)).to_dense(), expected)


@pytest.mark.parametrize("on", [(0,), (11,), (17,), (16, 3)], ids=str)
def test_a_gate_on_eighteen_qubits_is_one_pass(on):
    x, gate, dims = kets(2**18), kets(2 ** len(on), 2 ** len(on)), (2,) * 18

    def expected(x, gate):
        moved = x.view(dims).movedim(on, tuple(range(len(on))))
        return (gate @ moved.reshape(len(gate), -1)).view(dims).movedim(tuple(range(len(on))), on).flatten()

    gated = functools.partial(F.evolve, dims=dims, on=on)
    agree(gated, expected, x, gate)
    steps = ql.explain(gated, x, gate)
    assert [step.operation for step in steps if math.prod(step.sizes.values()) >= 2**18] == ["apply_local_gate"]


def test_a_locally_evolved_state_outlives_what_it_was_made_from():
    x, gate = kets(3, 2, 6), kets(2, 2)
    weights = torch.rand(3, 2)
    states = [F.evolve(F.mix(x, weights, window=window), gate, dims=(2, 3), on=0) for window in (None, 2)]
    expected = [rho.to_dense() for rho in states]
    for tensor in (x, gate, weights):
        tensor.zero_()
    torch.testing.assert_close([rho.to_dense() for rho in states], expected)


@pytest.mark.parametrize(("on", "equation"), [(0, "...ij,...jaib->...ab"), (-1, "...ij,...ajbi->...ab")])
def test_one_mixture_conditioned_on_many_kets(on, equation):
    mask, inputs = torch.arange(9) != 4, (kets(9, 6), torch.rand(9) + 0.1, kets(19, 3 if on else 2))

    def found(x, weights, ket):
        return conditioned(F.mix(torch.where(mask[:, None], x, torch.nan), weights, mask), ket, on)

    agree(found, lambda x, w, ket: textbook_conditioned(textbook.mix(x, w, mask), ket, equation), *inputs)
    agree(
        lambda x, ket: conditioned(factors(x)[None, None], ket, on),
        lambda x, ket: textbook_conditioned(outer_sum(x)[None, None], ket, equation),
        *inputs[::2],
    )


@pytest.mark.parametrize(
    "as_state", [F.tensor_product, lambda *xs: textbook.kron(*xs), lambda *xs: matrices(dense(textbook.kron(*xs)))]
)
def test_conditioning_on_several_subsystems_in_their_order(as_state):
    a, b, c, ket = kets(2), kets(3), kets(4), kets(5, 8)
    rho, probability = F.condition(as_state(a, b, c), ket, (2, 3, 4), (2, 0))
    torch.testing.assert_close(rho.to_dense(), projector(b).expand(5, 3, 3))
    torch.testing.assert_close(probability, F.overlap(F.tensor_product(c, a), ket))


@pytest.mark.parametrize("as_state", [lambda x: x, lambda x: matrices(dense(x))])
def test_impossible_and_rare_outcomes(as_state):
    def found(x):
        return conditioned(as_state(x), torch.tensor([0.0, 1.0]))

    (output, gradient), _ = evaluate(found, [torch.tensor([[1.0, 2, 3, 0, 0, 0], [1, 2, 3, 0, 1e-14, 0]])])
    torch.testing.assert_close(output.real, torch.stack([torch.zeros(3, 3), torch.eye(3)[1].diag()]))
    assert gradient.isfinite().all()


@pytest.mark.parametrize("as_state", [lambda x: x, lambda x: 1e-6 * matrices(dense(x))])
def test_an_outcome_that_only_rounding_allows_is_impossible(as_state):
    bases = torch.linalg.qr(kets(200, 2, 2).cdouble()).Q.cfloat()
    x = (bases[:, 0, :, None] * kets(200, 1, 3)).flatten(1).requires_grad_()
    rho, probability = F.condition(as_state(x), bases[:, 1], (2, 3), 0)
    assert not probability.any() and not rho.to_dense().any()
    assert torch.autograd.grad(rho.to_dense().real.sum() + probability.sum(), x)[0].abs().max() < 1e-5
    assert F.condition(as_state(x), bases[:, 1] + 0.01 * bases[:, 0], (2, 3), 0)[0].trace().allclose(torch.ones(200))


class Blocks(torch.nn.Module):
    def forward(self, x, joint):
        rho = F.evolve(F.mix(x), joint[:2, :2], dims=(2, 3), on=0)
        left, probability = F.condition(F.mix(joint), x[:, 0, :2], (2, 3), 0)
        return F.product(rho, factors(x), True).real.sum(-1) + F.purity(left) + probability


def test_they_export_for_any_size():
    joint, axes = kets(7, 6), {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("tokens", min=2)}
    program = torch.export.export(Blocks(), (kets(9, 3, 6), joint), dynamic_shapes=[axes, None]).module()
    inputs = [kets(4, 8, 6), joint]
    expected, upstream = evaluate(Blocks(), inputs)
    torch.testing.assert_close(evaluate(program, inputs, upstream)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(0, 2, 6), (3, 0, 6)])
def test_nothing_gives_zero(shape):
    rho = F.mix(kets(*shape))
    for state in (rho, matrices(rho.to_dense())):
        results = [
            F.product(state, rho),
            F.product(rho, state, True),
            conditioned(state, kets(2)),
            F.evolve(state, kets(3, 3), dims=(2, 3), on=1).to_dense(),
        ]
        assert all(len(result) == shape[0] and not result.any() for result in results)


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda: factors(torch.ones(3)), ValueError, "rows"),
        (lambda: factors(torch.ones(3, 2, dtype=torch.int64)), TypeError, "rows"),
        (lambda: factors(F.mix(kets(2, 2, 3))), TypeError, "rows"),
        (lambda: F.product(kets(2), kets(3)), ValueError, "dimension"),
        (lambda: F.product(torch.eye(2) / 2, kets(2)), ValueError, "from_dense"),
        (lambda: F.product(kets(2), kets(2), kets(2)), TypeError, "diagonal"),
        (lambda: F.condition(kets(6), kets(3), (2, 3), 0), ValueError, "ket must"),
        (lambda: F.condition(kets(6), kets(2), (2, 2), 0), ValueError, "dims must"),
        (lambda: F.condition(kets(6), kets(2), (2, 3), 2), ValueError, "on must"),
        (lambda: F.condition(kets(4, 6), kets(3, 2), (2, 3), 0), ValueError, "state and ket"),
        (lambda: F.condition(kets(6), F.mix(kets(3, 2)), (2, 3), 0), TypeError, "ket must"),
        (lambda: F.evolve(kets(6), kets(2, 2), on=0), ValueError, "dims is missing"),
        (lambda: F.evolve(kets(6), kets(2, 2), dims=(2, 3)), ValueError, "on is missing"),
        (lambda: F.evolve(kets(6), kets(2, 2), dims=(2, 3), on=1), ValueError, "unitary must"),
        (lambda: F.evolve(kets(4), kets(4, 4), dims=(2, 2), on=(0, 0)), ValueError, "on must"),
        (lambda: F.apply_channel(kets(6), kets(1, 2, 2), dims=(2, 3), on=0.0), TypeError, "on must"),
        (lambda: F.apply_channel(kets(6), kets(1, 2, 3), dims=(2, 3), on=0), ValueError, "kraus must"),
    ],
)
def test_mistakes_name_the_argument(call, error, name):
    with pytest.raises(error, match=name):
        call()
