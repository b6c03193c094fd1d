"""Real batches: repeated words, sets of any size, shared kets and the maximum over positions, on every back end."""

import math

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import agree, evaluate, kets, ragged_mask
from tests.contract.kinds import (
    BATCH,
    DIM,
    KINDS,
    dense,
    hermitian_part,
    in_sets,
    looked_up,
    mix_matrices,
    positive,
    table_and_ids,
    words,
)
from tests.contract.test_core import weightings, weights_and_mask
from tests.contract.test_toolbox import FUNCTIONS
from tests.overrule import favouring

OFFSETS = {"small": (9, [0, 3, 3, 7, 9]), "large": (45, [0, 0, 31, 34]), "none": (0, [0, 0])}
offsets = pytest.mark.parametrize(("count", "starts"), OFFSETS.values(), ids=OFFSETS)


@weightings
@offsets
def test_sets(device, count, starts, weighting):
    inputs = kets(count, DIM), torch.tensor(starts), *weights_and_mask(weighting, (count, DIM))
    agree(
        lambda v, x, starts, *rest: F.measure(F.mix(x, *rest, offsets=starts), v),
        lambda v, *xs: textbook.measure(in_sets(*xs), v),
        kets(5, DIM),
        *inputs,
        device=device,
    )
    agree(
        lambda x, starts, *rest: F.superpose(x, None, *rest, offsets=starts),
        lambda *xs: in_sets(*xs, mix=lambda x, *rest: textbook.superpose(x, None, *rest)),
        *inputs,
        device=device,
    )


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("overlap", "arithmetic")])
@offsets
@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_every_function_reads_sets(device, name, count, starts):
    function, expected, others = FUNCTIONS[name]
    agree(
        lambda x, starts, w, mask, *rest: function(F.mix(x, w, mask, offsets=starts), *rest),
        lambda x, starts, w, mask, *rest: expected(in_sets(x, starts, w, mask), *rest),
        kets(count, DIM),
        torch.tensor(starts),
        *weights_and_mask("masked", (count, DIM)),
        *others(),
        device=device,
    )


@offsets
def test_sets_are_indexed_scaled_and_compared(count, starts):
    x, starts, factor = kets(count, DIM), torch.tensor(starts), torch.rand(len(starts))
    rho, matrices = F.mix(x, offsets=starts), in_sets(x, starts)
    plain = ql.DensityMatrix.from_dense(matrices)
    for read in (lambda s: s[1:], lambda s: s.unbind()[1], lambda s: factor * s + s, lambda s: F.stack([s, s])):
        torch.testing.assert_close(dense(read(rho)), dense(read(plain)))
    for read in (F.entropy, lambda s: F.overlap(s[:, None], s[None]), lambda s: F.trace_distance(s, s[0])):
        torch.testing.assert_close(read(rho), read(plain))


def test_sets_of_matrices():
    agree(
        lambda rho, starts, *rest: F.mix(ql.DensityMatrix.from_dense(rho), *rest, offsets=starts).to_dense(),
        lambda rho, *rest: in_sets(hermitian_part(rho), *rest, mix=mix_matrices),
        2 * positive(9, DIM),
        torch.tensor([0, 3, 3, 7]),
        *weights_and_mask("masked", (9, DIM)),
    )


@weightings
def test_tables_take_offsets(device, weighting):
    inputs = *table_and_ids(19), torch.tensor([0, 5, 5, 12]), *weights_and_mask(weighting, (19, DIM))

    def bag(amplitude, phase, ids, starts, *rest):
        layer = ql.ComplexEmbeddingBag(7, DIM, 0, device="meta")
        return torch.func.functional_call(
            layer, {"amplitude": amplitude, "phase": phase}, (ids, *rest), {"offsets": starts}
        )

    def expected(mix):
        return lambda a, p, ids, *rest: in_sets(looked_up(a, p, ids), *rest, mix=mix)

    agree(bag, expected(lambda x, *rest: textbook.superpose(x, None, *rest)), *inputs, device=device)
    agree(
        lambda a, p, ids, starts, *rest: words(a, p, ids, *rest, offsets=starts).to_dense(),
        expected(textbook.mix),
        *inputs,
        device=device,
    )


def test_jagged_tensors_are_sets():
    def jagged(flat):
        return torch.nested.nested_tensor_from_jagged(flat, bounds)

    bounds, x, weights, ids = torch.tensor([0, 3, 3, 9]), kets(9, DIM), torch.rand(9), torch.randint(7, (9,))
    starts, bag, mixture = bounds[:-1], ql.ComplexEmbeddingBag(7, DIM), ql.ComplexEmbeddingMixture(7, DIM)
    pairs = [
        (F.mix(jagged(x), jagged(weights)), F.mix(x, weights, offsets=starts)),
        (mixture(jagged(ids), jagged(weights)), mixture(ids, weights, offsets=starts)),
        (bag(jagged(ids), "norm"), bag(ids, "norm", offsets=starts)),
        (F.superpose(jagged(x.real), jagged(x.imag)), ql.Superposition()(x.real, x.imag, offsets=starts)),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(dense(found), dense(expected))
    with pytest.raises(ValueError, match="weights"):
        F.mix(jagged(x), torch.nested.nested_tensor_from_jagged(weights, torch.tensor([0, 2, 3, 9])))


@pytest.mark.parametrize("starts", [[1, 3], [0, 4, 3], [0, 10], [0, -1], [[0, 1]], [0.0, 1.0]], ids=str)
def test_bad_offsets_are_named(starts):
    x, ids = kets(9, DIM), torch.zeros(9, dtype=torch.long)
    takers = [
        (F.mix, x),
        (F.superpose, x),
        (ql.ComplexEmbeddingBag(7, 3), ids),
        (ql.ComplexEmbeddingMixture(7, 3), ids),
    ]
    for take, tokens in takers:
        with pytest.raises((ValueError, TypeError), match="offsets"):
            take(tokens, offsets=torch.tensor(starts))


@pytest.mark.parametrize(
    ("tokens", "dim", "operators"), [((3, 9), 6, 5), ((8, 300), 6, 200), ((0, 3), 4, 2), ((2, 0), 4, 2)]
)
@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_words_by_either_algebra(device, tokens, dim, operators):
    agree(
        lambda v, *xs: F.measure(words(*xs), v),
        lambda v, a, p, ids: textbook.measure(textbook.mix(looked_up(a, p, ids)), v),
        kets(operators, dim),
        torch.randn(5000, dim) + 2,  # or many words would mix to I / D, where the vectors' gradient cancels
        torch.rand(5000, dim),
        torch.randint(5000, tokens),
        device=device,
    )


def rows_measured(function, *arguments):
    with favouring("measure_kets"):
        steps = [step for step in ql.explain(function, *arguments) if step.operation.startswith("measure")]
    return [step.sizes["batch"] * step.sizes.get("tokens", 1) for step in steps]


def test_each_distinct_word_and_each_expanded_ket_is_measured_once():
    head, x, weights = ql.Measurement(DIM, 3), kets(2, 1, 5, DIM), torch.rand(2, 400, 5)
    assert rows_measured(head, ql.ComplexEmbeddingMixture(9, DIM, 0)(torch.tensor([[4, 4, 0], [7, 4, 0]] * 99))) == [2]
    assert rows_measured(head, F.mix(x, weights)) == [10]
    assert rows_measured(head, F.mix(x.expand(2, 400, 5, DIM), weights)) == [10]
    assert rows_measured(head, x.expand(2, 4, 5, DIM)) == [10]
    with favouring("measure_matrix_projectors"):
        steps = ql.explain(head, ql.DensityMatrix.from_dense(positive(2, 1, DIM).expand(2, 4, DIM, DIM)))
    assert [step.sizes["batch"] for step in steps if step.operation.startswith("measure")] == [2]


@pytest.mark.parametrize("window", [None, 2])
def test_expanded_kets_get_their_gradient(device, window):
    def function(mix):
        return lambda x, w, mask: mix(x.expand(2, 4, 5, DIM), w, mask)

    inputs = kets(2, 1, 5, DIM), *weights_and_mask("masked", (2, 4, 5, DIM))
    found, upstream = evaluate(function(lambda *xs: dense(F.mix(*xs, window))), inputs, device=device)
    expected, _ = evaluate(function(lambda x, *xs: dense(F.mix(x.clone(), *xs, window))), inputs, upstream, device)
    torch.testing.assert_close(found, expected)


def test_an_expanded_leaf_gets_the_gradient_of_each_copy():
    x, weights, vectors = kets(1, 5, DIM).expand(4, 5, DIM), torch.rand(4, 5), kets(3, DIM)
    agree(
        lambda *xs: F.measure(F.mix(*xs), vectors),
        lambda *xs: textbook.measure(textbook.mix(*xs), vectors.to(xs[0].dtype)),
        x,
        weights,
    )


def largest(values, mask):
    spread = mask[(..., *[None] * (values.ndim - mask.ndim))]
    found = torch.where(spread, values, -1).amax(mask.ndim - 1)
    return torch.where(spread.any(mask.ndim - 1), found, 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mask", [[[True, False, True], [False, False, False]], [True, True]], ids=["last", "first"])
def test_max_over(device, kind, mask):
    build, written_out, make = KINDS[kind]
    agree(
        lambda v, mask, *xs: F.measure(build(*xs), v, max_over=mask),
        lambda v, mask, *xs: largest(textbook.measure(written_out(*xs), v), mask),
        kets(19, DIM),
        torch.tensor(mask),
        *make(),
        device=device,
    )


TIED = {
    "kets": lambda x: x,
    "products": lambda x: F.tensor_product(x[..., :2], x[..., 2:5]),
    "windows": lambda x: F.mix(x, window=(1, 2)),
}


@pytest.mark.parametrize("make", TIED.values(), ids=TIED)
def test_ties_share_the_gradient_as_in_masked_max(device, make):
    x, mask = kets(2, 3, DIM)[:, [0, 1, 0, 1, 2, 0, 1]], torch.arange(7) != 3
    inputs = x, kets(19, DIM), mask.expand(2, 7)
    found, upstream = evaluate(lambda x, v, m: F.measure(make(x), v, max_over=m).flatten(1), inputs, device=device)
    expected, _ = evaluate(lambda x, v, m: F.masked_max(F.measure(make(x), v).flatten(2), m), inputs, upstream, device)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("make", [*list(TIED.values())[:2], lambda x: F.mix(x[..., None, :])])
def test_nan_under_max_over_reaches_nothing(device, make):
    x, mask = kets(3, 5, DIM), ragged_mask(3, 5)
    results = []
    for filler in (0, torch.nan):
        torch.manual_seed(1)
        inputs = torch.where(mask[..., None], x, filler), kets(4, DIM), mask
        results.append(evaluate(lambda x, v, m: F.measure(make(x), v, max_over=m), inputs, device=device)[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "state",
    [lambda: kets(4, 50, DIM), lambda: ql.ComplexEmbeddingMixture(9, DIM, window=(1, 2))(torch.randint(9, (4, 50)))],
)
def test_max_over_saves_no_probabilities_of_positions(state):
    saved, head, state = [], ql.Measurement(DIM, 64), state()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        head(state, max_over=torch.ones(4, 50, dtype=torch.bool))
    assert sum(x.nbytes for x in saved) < torch.empty(4, 50, 64).nbytes


@pytest.mark.parametrize("mask", [torch.ones(BATCH), torch.ones(3, 2).bool(), torch.ones(*BATCH, 1).bool(), True])
def test_a_bad_max_over_is_named(mask):
    with pytest.raises((ValueError, TypeError), match="max_over"):
        F.measure(kets(*BATCH, DIM), kets(2, DIM), max_over=mask)


@pytest.mark.parametrize("masks", [None, (3, 1, 5), (3, 4, 5), (5,)], ids=str)
@pytest.mark.parametrize("weights", [(3, 4, 5), (1, 4, 5), "norm"], ids=str)
@pytest.mark.parametrize("form", ["complex", "real", "polar", "product"])
def test_superpositions_share_kets_that_broadcast(device, form, weights, masks):
    mask = None if masks is None else (torch.rand(masks) < 0.7).index_fill(-1, torch.tensor([0, 1]), True)
    weights = weights if weights == "norm" else torch.randn(weights)

    def spelled(expanded, x, weights, mask):
        wide = not isinstance(weights, str) or masks == (3, 4, 5)
        x = x.expand(3, 4, 5, 6).contiguous() if expanded and wide else x
        tokens = {"complex": (x, None), "real": (x.real, None), "polar": (x.real, x.imag)}
        return F.superpose(*tokens.get(form, (F.tensor_product(x[..., :2], x[..., 2:]), None)), weights, mask)

    def formula(*inputs):
        with ql.use_backend("reference"):
            return spelled(True, *inputs)

    agree(lambda *inputs: spelled(False, *inputs), formula, kets(3, 1, 5, 6), weights, mask, device=device)


@pytest.mark.parametrize("polar", [False, True])
def test_a_masked_nan_stays_out_of_superpositions_that_share_it(device, polar):
    x, weights, mask = kets(3, 1, 5, 6), torch.randn(3, 4, 5), torch.arange(5) != 2

    def superposed(x, weights):
        return F.superpose(*((x.real, x.imag) if polar else (x, None)), weights, mask.to(x.device))

    clean, upstream = evaluate(superposed, [x, weights], device=device)
    x[:, :, 2] = weights[:, :, 2] = torch.nan
    torch.testing.assert_close(evaluate(superposed, [x, weights], upstream, device)[0], clean)


def test_expanded_kets_that_need_no_gradient_are_superposed_without_a_copy():
    x, weights = kets(8, 1, 50, 64), torch.randn(8, 50, 50)
    steps = ql.explain(F.superpose, x.expand(8, 50, 50, 64), None, weights)
    assert {step.operation for step in steps} >= {"matmul"}
    assert all(math.prod(step.sizes.values()) <= x.numel() for step in steps if step.operation != "matmul")
    torch.testing.assert_close(F.superpose(x.expand(8, 50, 50, 64), None, weights), F.superpose(x, None, weights))


@pytest.mark.parametrize("sites", [5, 7, 101])
def test_padding_among_many_sites_is_found_in_few_stages(sites):
    x, vectors = torch.randn(3, sites, 2), F.tensor_product(*torch.randn(4, sites, 2).unbind(1))
    x[1, -1] = x[2, sites // 2] = 0

    def read():
        return F.measure(F.tensor_product(*x.unbind(1)), vectors, log=True)

    assert read().isfinite().all(-1).tolist() == [True, False, False]
    assert len(ql.explain(read)) < 40


@pytest.mark.parametrize("tokens", [1, 9])
def test_conditioning_on_an_expanded_ket_keeps_its_batch(tokens):
    rho, ket = F.mix(kets(2, tokens, 6)), kets(1, 1, 3).expand(4, 1, 3)
    found, expected = [F.condition(rho, x, (2, 3), 1) for x in (ket, ket.contiguous())]
    torch.testing.assert_close((found[0].to_dense(), found[1]), (expected[0].to_dense(), expected[1]))
