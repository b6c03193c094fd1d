"""`recur` and `observe` against loops over dense matrices, by every way that a reader may choose."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import qlayers as ql
from qlayers import functional as F
from qlayers.functional import recurrence as functions
from qlayers.planning.chain import recurrence as links
from tests.contract import textbook
from tests.contract.harness import agree, evaluate, kets, ragged_mask
from tests.contract.kinds import BATCH, DIM, KINDS, halving, positive, projector, recurrence
from tests.overrule import favouring

dense = ql.DensityMatrix.from_dense
HOLES = torch.tensor([[False, True, True], [True, False, True]])


@pytest.fixture(params=["channel_scan", "delay"], ids=["scanned", "pulled"])
def way(request, monkeypatch):
    """Overrule the cost model: scan, or pull the reader back through time."""
    for module in (functions, links):
        monkeypatch.setattr(module, "may_pay_to_pull_back", lambda length, *_: length > 0)
    with favouring(request.param):
        yield


def operations(function, *arguments):
    return {step.operation for step in ql.explain(function, *arguments)}


def instrument(symbols, count, dim):
    return torch.linalg.qr(kets(symbols * count * dim, dim)).Q.reshape(symbols, count, dim, dim)


def filtered(start, kraus, outcomes, mask=None):
    """The log-probabilities and the entries of the last state, side by side."""
    state, found = start / start.diagonal(0, -2, -1).real.sum(-1)[..., None, None], []
    mask = torch.ones_like(outcomes, dtype=torch.bool) if mask is None else mask
    for symbol, counts in zip(outcomes.unbind(-1), mask.unbind(-1), strict=True):
        operators = kraus[symbol * counts]
        after = (operators @ state[..., None, :, :] @ operators.mH).sum(-3)
        chance = after.diagonal(0, -2, -1).real.sum(-1)
        found.append(chance.log() * counts)
        state = torch.where(counts[..., None, None], after / chance[..., None, None], state)
    return torch.cat([torch.stack(found, -1), torch.view_as_real(state).flatten(-3)], -1)


def flat(results):
    """Of either scan's record, with a floor under −∞."""
    return results if torch.is_tensor(results) else torch.cat([x.flatten(1) for x in results], 1).clamp_min(-99)


def observed(*arguments):
    found, last = F.observe(*arguments)
    return torch.cat([found, torch.view_as_real(last.to_dense()).flatten(-3)], -1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_state_is_an_input_and_a_start(way, kind):
    build, written_out, make = KINDS[kind]
    agree(
        lambda x, kraus, v, *xs: F.measure(F.recur(x, kraus, build(*xs), HOLES), v),
        lambda x, kraus, v, *xs: textbook.measure(recurrence(projector(x), kraus, written_out(*xs), HOLES), v),
        *(kets(2, DIM), halving(1), kets(4, DIM), *make()),
    )
    agree(
        lambda x, kraus, v, *xs: F.measure(F.recur(build(*xs), kraus, x), v),
        lambda x, kraus, v, *xs: textbook.measure(recurrence(written_out(*xs), kraus, projector(x)), v),
        *(kets(5, DIM), halving(1), kets(4, DIM), *make()),
    )


@pytest.mark.parametrize("kind", ["real kets", "entangled", "evolved", "dense", "difference", "recurred"])
def test_a_model_starts_at_any_kind_of_state(kind):
    build, written_out, make = KINDS[kind]
    outcomes = torch.randint(3, (3, 4))
    agree(
        lambda kraus, *xs: observed(build(*xs), kraus, outcomes.to(torch.uint8)),
        lambda kraus, *xs: filtered(written_out(*xs), kraus, outcomes),
        *(instrument(3, 2, DIM), *make()),
    )


@pytest.mark.parametrize("make", [F.mix, lambda x: x[..., 0, :], lambda x: dense(x[..., :4, :].repeat(1, 1, 2, 1))])
def test_nan_under_a_false_mask_reaches_nothing(way, make):
    layer, mask, x, vectors = ql.DensityRNN(4), ragged_mask(3, 5), kets(3, 5, 2, 4), kets(3, 4)

    def function(x, *parameters):
        named = dict(zip(layer.state_dict(), parameters, strict=True))
        return F.measure(torch.func.functional_call(layer, named, (make(x), mask)), vectors)

    expected, upstream = evaluate(function, [x, *layer.parameters()])
    x[~mask] = torch.nan
    assert all(map(torch.equal, evaluate(function, [x, *layer.parameters()], upstream)[0], expected))
    torch.testing.assert_close(expected[0][-1], F.measure(layer.start, vectors).expand(5, -1))


@pytest.mark.parametrize(
    ("start", "steps", "mask"), [((), (4,), (3, 4)), ((2, 1), (3, 4), (3, 4)), ((3,), (1, 4), (4,))]
)
def test_the_start_the_steps_and_the_mask_broadcast(way, start, steps, mask):
    mask, steps = torch.rand(mask) < 0.6, (1,) * (len(mask) - len(steps)) + steps
    agree(
        lambda x, kraus, y, v: F.measure(F.recur(x, kraus, y, mask), v),
        lambda x, kraus, y, v: textbook.measure(recurrence(projector(x), kraus, projector(y), mask), v),
        *(kets(*start, DIM), halving(1), kets(*steps, DIM), kets(2, DIM)),
    )
    inputs = kets(*start, DIM), instrument(3, 1, DIM), torch.randint(3, steps), mask
    torch.testing.assert_close(observed(*inputs), filtered(projector(inputs[0]), *inputs[1:]))


def test_the_reader_chooses_and_a_state_that_is_read_often_is_scanned_once():
    def state(length, dim, count=1):
        return F.recur(kets(dim), kets(count, dim, dim) / dim, kets(16, length, dim))

    short, vectors = state(60, 64), kets(64, 64)
    assert "channel_scan" not in operations(F.measure, short, vectors)
    assert sum("channel_scan" in operations(F.measure, short, vectors) for _ in range(12)) == 1
    assert "channel_scan" in operations(F.measure, state(200, 8), kets(8, 8))
    assert "channel_scan" in operations(F.measure, state(6, 64, 2), vectors)


@pytest.mark.parametrize(("length", "dim"), [(11, 40), (5, 200)])
def test_pulling_back_as_planned(length, dim):
    inputs = kets(dim), kets(1, dim, dim) / (2 * dim) ** 0.5, kets(8 if dim < 99 else 1, length, 2, dim), kets(3, dim)

    def function(x, kraus, y, vectors):
        return F.measure(F.recur(x, kraus, F.mix(y)), vectors)

    assert "delay" in operations(function, *inputs)
    agree(function, lambda x, k, y, v: textbook.measure(recurrence(projector(x), k, textbook.mix(y)), v), *inputs)


def test_laziness_does_not_show(way):
    def function(x, kraus, y, vectors, disturb):
        kraus, y, mask = kraus.clone(), y.clone(), HOLES.clone()
        states = F.recur(x, kraus, y, mask)
        if not disturb:
            return F.measure(states, vectors)
        with torch.no_grad():
            states.to_dense(), mask.zero_(), kraus.data.zero_(), y.data.zero_()
        return checkpoint(F.measure, states, vectors, use_reentrant=False)

    inputs = kets(DIM), halving(1), kets(*BATCH, DIM), kets(2, DIM)
    expected, upstream = evaluate(function, [*inputs, False])
    torch.testing.assert_close(evaluate(function, [*inputs, True], upstream)[0], expected)


def test_second_derivatives_and_vmap(way):
    def function(x, kraus, y, vectors):
        return F.measure(F.recur(x, kraus, y, HOLES), vectors)

    inputs = kets(DIM), halving(1), kets(*BATCH, DIM), kets(2, DIM)
    assert torch.autograd.gradgradcheck(function, [x.cdouble().requires_grad_() for x in inputs], fast_mode=True)
    batched = torch.vmap(function)(*[torch.stack([x, x]) for x in inputs])
    torch.testing.assert_close(batched[1], function(*inputs))


@pytest.mark.parametrize(("batch", "length", "dim"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_sizes_of_zero(backend, way, batch, length, dim):
    start, kraus, mask = kets(dim).requires_grad_(), kets(1, dim, dim), torch.ones(batch, length, dtype=torch.bool)
    states = F.recur(start, kraus, kets(batch, length, dim), mask)
    assert F.measure(states, kets(2, dim)).shape == (batch, length, 2)
    assert states.to_dense().shape == (batch, length, dim, dim)
    found, last = F.observe(start, kraus[None], torch.zeros(batch, length, dtype=torch.long), mask)
    assert (found.shape, last.shape) == ((batch, length), (batch, dim, dim))
    assert torch.autograd.grad(last.to_dense().real.sum(), start)[0].isfinite().all()


def test_an_impossible_outcome_spoils_nothing_else(device):
    kraus = torch.zeros(3, 1, 3, 3, dtype=torch.complex64)
    kraus[:2, :, :2, :2], kraus[2, 0, 2, 2] = instrument(2, 1, 2), 1
    outcomes, start = torch.tensor([[0, 2, 1], [1, -100, 0]]), torch.tensor([0.6, 0.8j, 0])
    upstream = torch.randn(2, 3 + 18)
    upstream[0, 1:] = torch.nan
    found, _ = evaluate(observed, [start, kraus, outcomes, outcomes >= 0], upstream, device)
    assert found[0][0, 1:].tolist() == [-math.inf] * 2 + [0] * 18
    mask = torch.tensor([[True, False, False], [True, False, True]])
    expected, _ = evaluate(
        lambda x, k: filtered(projector(x), k, outcomes, mask), [start, kraus], upstream.nan_to_num()
    )
    torch.testing.assert_close((found[0][1], *found[1:]), (expected[0][1], *expected[1:]))


@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_an_outcome_may_be_very_unlikely(device):
    kraus, outcomes = instrument(2, 1, 3), torch.tensor([[0, 1, 1, 0]])
    found, upstream = evaluate(lambda k: observed(k[0, 0, 0], 2.0**-50 * k, outcomes.to(device)), [kraus], None, device)
    expected, _ = evaluate(lambda k: observed(k[0, 0, 0], k, outcomes), [kraus], upstream)
    expected[0][:, :4] -= 100 * math.log(2)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_ten_thousand_steps_neither_underflow_nor_drift():
    model, cell, x = ql.HiddenMarkov(5, 3), ql.DensityRNN(3, memory=0.9), kets(10_000, 3)
    outcomes = torch.randint(5, (10_000,))
    found, last = model.observe(outcomes)
    ket, kraus, expected = textbook.unit(model.start.detach().cdouble()).numpy(), model.kraus.detach().numpy(), []
    for symbol in outcomes.tolist():
        ket = kraus[symbol, 0] @ ket
        expected.append((abs(ket) ** 2).sum())
        ket = ket / expected[-1] ** 0.5
    torch.testing.assert_close(found.double(), torch.tensor(expected).log(), rtol=0, atol=1e-4)
    torch.testing.assert_close(last.to_dense(), projector(torch.tensor(ket)).cfloat(), rtol=0, atol=2e-5)
    traces = cell(x).trace()
    assert (traces - 1).abs().max() < 1e-5
    (found.mean() + traces.mean()).backward()
    assert all(x.grad.isfinite().all() for x in (*model.parameters(), *cell.parameters()))


def test_the_layers_keep_their_constraints_and_go_on_from_a_state():
    model, cell, outcomes, x = (
        ql.HiddenMarkov(3, 4, 2),
        ql.DensityRNN(4, 2, 0.7),
        torch.randint(3, (2, 6)),
        kets(2, 6, 4),
    )
    assert cell.memory.item() == pytest.approx(0.7)
    for layer in (model, cell):
        torch.nn.init.normal_(layer.offset, std=3)
        stacked = layer.kraus.flatten(0, -2)
        torch.testing.assert_close(stacked.mH @ stacked, torch.eye(4).cfloat())
    expected = recurrence(projector(cell.start), 0.7**0.5 * cell.kraus, 0.3 * projector(x))
    torch.testing.assert_close(cell(x[:, 4:], start=cell(x[:, :4])[:, -1]).to_dense(), expected[:, 4:])
    whole, state = model(outcomes), model.observe(outcomes[:, :4])[1]
    torch.testing.assert_close(model(outcomes[:, 4:], start=state), whole[:, 4:])
    torch.testing.assert_close(model.predict(state).gather(1, outcomes[:, 4:5]).log(), whole[:, 4:5])


def test_samples_follow_the_model_and_their_generator():
    model = ql.HiddenMarkov(2, 3)
    torch.nn.init.normal_(model.offset)
    before = torch.get_rng_state()
    first, second = [model.sample((20_000, 3), generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(first, second) and torch.equal(before, torch.get_rng_state())
    sequences, counts = first.unique(dim=0, return_counts=True)
    torch.testing.assert_close(counts / 20_000, model(sequences).sum(-1).exp(), rtol=0, atol=0.015)
    assert model.sample(4, dense(positive(5, 3))).shape == (5, 4)


X, KRAUS, SYMBOLS = torch.ones(4), torch.ones(2, 4, 4), torch.zeros(2, 3, dtype=torch.long)
MISTAKES = [
    (lambda: F.recur(X, KRAUS[0], X[None]), ValueError, "kraus"),
    (lambda: F.recur(X, KRAUS[:, :3], X[None]), ValueError, "kraus"),
    (lambda: F.recur(X, KRAUS.double(), X[None]), TypeError, "kraus"),
    (lambda: F.recur(X, KRAUS, X), ValueError, "inputs"),
    (lambda: F.recur(X, KRAUS, torch.ones(2, 5)), ValueError, "inputs"),
    (lambda: F.recur(X.expand(3, 4), KRAUS, X.expand(2, 5, 4)), ValueError, "start and inputs"),
    (lambda: F.recur(torch.eye(4) / 4, KRAUS, X[None]), ValueError, "start is a bare tensor"),
    (lambda: F.recur(X, KRAUS, X.expand(2, 4), torch.ones(3).bool()), ValueError, "mask"),
    (lambda: F.observe(X, KRAUS, SYMBOLS), ValueError, "kraus"),
    (lambda: F.observe(X, KRAUS[None][:0], SYMBOLS), ValueError, "kraus"),
    (lambda: F.observe(X, KRAUS[None], SYMBOLS + 1), IndexError, "outcomes"),
    (lambda: F.observe(X, KRAUS[None], SYMBOLS - 1, SYMBOLS + 1), IndexError, "outcomes"),
    (lambda: F.observe(X, KRAUS[None], SYMBOLS.float()), TypeError, "outcomes"),
    (lambda: F.observe(X, KRAUS[None], SYMBOLS[0, 0]), ValueError, "outcomes"),
    (lambda: ql.DensityRNN(4, memory=1), ValueError, "memory"),
    (lambda: ql.DensityRNN(4, 0), ValueError, "num_kraus"),
    (lambda: ql.HiddenMarkov(0, 4), ValueError, "num_symbols"),
    (lambda: ql.HiddenMarkov(2, 4).sample((2, -1)), ValueError, "shape"),
    (lambda: ql.HiddenMarkov(2, 4).sample(3, 0 * X), ValueError, "start"),
    (lambda: ql.HiddenMarkov(2, 3).sample(3, X), ValueError, "^start"),
    (lambda: ql.HiddenMarkov(2, 3).predict(X), ValueError, "^state"),
    (lambda: ql.HiddenMarkov(2, 3)(SYMBOLS, start=X), ValueError, "^start"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_mistakes_name_their_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
