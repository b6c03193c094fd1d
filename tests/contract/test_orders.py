"""Every order in which a reader can take a map or a product gives the same numbers, and laziness never shows."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import qlayers as ql
from qlayers import functional as F
from qlayers.planning.operations import einsum
from tests import overrule
from tests.contract import textbook
from tests.contract.harness import agree, assert_rows_close, evaluate, hermitian, kets
from tests.contract.kinds import hermitian_part
from tests.contract.test_toolbox import channel, expected_values, trace_of_product

dense = ql.DensityMatrix.from_dense
LAYOUTS = {
    "plain": lambda x: x,
    "adjoint": lambda x: x.mH.contiguous().mH,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}
SHAPES = [
    ((300, 3, 5), (300, 5, 2)),
    ((9, 1, 700), (9, 700, 1)),
    ((2, 1, 19, 37), (1, 3, 37, 21)),
    ((70, 300), (300, 50)),
    ((33, 20), (5, 20, 35)),
    ((4, 40, 1), (4, 1, 40)),
    ((3, 0, 4), (3, 4, 5)),
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("layouts", [("plain", "adjoint"), ("adjoint", "plain"), ("strided", "strided")], ids=str)
@pytest.mark.parametrize("real", [(False, False), (True, False), (False, True), (True, True)], ids=str)
def test_the_matrix_product(shapes, layouts, real):
    left, right = (torch.randn(shape) if is_real else kets(*shape) for shape, is_real in zip(shapes, real, strict=True))
    agree(
        lambda a, b: einsum("...ij,...jk->...ik", LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b)),
        lambda a, b: a @ b if all(real) else (a + 0j) @ (b + 0j),
        left + 1,  # so that no lone dot product cancels by chance
        right + 1,
    )


def operations(function, *arguments):
    return [(step.operation, step.sizes) for step in ql.explain(function, *arguments)]


def test_few_vectors_are_pulled_back_and_a_state_that_is_read_often_is_pushed_once():
    x, u, v = kets(64, 16, 128), torch.linalg.qr(kets(128, 128)).Q, kets(8, 128)
    rho, states = F.mix(x), []
    assert operations(lambda: states.append(F.evolve(rho, u))) == []
    rows = [
        max(sizes["b"] * sizes["c"] // 128 for name, sizes in steps if name == "matmul")
        for steps in (operations(F.measure, states[0], v) for _ in range(300))
        if any(name == "matmul" for name, _ in steps)
    ]
    assert rows[0] == 8
    assert rows[-1] == 64 * 16 == max(rows)
    assert rows.count(64 * 16) == 1
    assert len(rows) < 100


@pytest.mark.parametrize("count", [1, 3])
def test_pulling_back(device, count):
    inputs = kets(40, 9, 48), kets(count, 40, 48) / 7
    for read, expected, operators in [
        (F.measure, textbook.measure, kets(2, 40)),
        (F.expectation, expected_values, hermitian(1, 40)),
    ]:
        agree(
            lambda x, kraus, a, read=read: read(F.apply_channel(F.mix(x), kraus), a),
            lambda x, kraus, a, expected=expected: expected(channel(textbook.mix(x), kraus), a),
            *inputs,
            operators + 0.3,
            device=device,
        )


@pytest.mark.parametrize(("batch", "dim", "products"), [(3000, 4, [(3000, 25)]), (3, 40, [(120, 123), (41, 41)])])
def test_channels_on_matrices(batch, dim, products):
    def function(rho, kraus):
        return F.apply_channel(dense(rho), kraus).to_dense()

    inputs = kets(batch, dim, dim), kets(3, dim + 1, dim)
    agree(function, lambda rho, kraus: channel(hermitian_part(rho), kraus), *inputs)
    found = [(sizes["b"], sizes["c"]) for name, sizes in operations(function, *inputs) if name == "matmul"]
    assert found[-len(products) :] == products


def test_a_long_loop_piles_nothing_up():
    u, rho = torch.linalg.qr(kets(8, 8)).Q, F.mix(kets(50, 3, 8))
    kraus, expected = torch.stack([0.6 * u, 0.8 * u]), rho.to_dense()
    for step in range(1500):
        rho, expected = F.apply_channel(rho, kraus) if step % 3 else F.evolve(rho, u), u @ expected @ u.mH
    assert len(operations(rho.to_dense)) < 6
    torch.testing.assert_close(rho.to_dense(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("make", [F.mix, lambda x: dense(x.mT @ x.conj()), lambda x: F.mix(x, window=2)])
def test_an_evolved_state_outlives_what_it_was_made_from(make):
    x, u = kets(3, 4, 6), kets(6, 6)
    source = make(x)
    evolved, expected = F.evolve(source, u), u @ source.to_dense() @ u.mH
    for tensor in (u, x, *torch.utils._pytree.tree_leaves(source)):
        tensor.zero_()
    for _ in range(2):
        torch.testing.assert_close(evolved.to_dense(), expected)
        evolved.to_dense().zero_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_read_without_gradients_takes_none_from_a_later_one(mode):
    def function(x, u, peek):
        rho = F.evolve(F.mix(x), u)
        with mode():
            rho.to_dense() if peek else None
        return rho.to_dense()

    found, upstream = evaluate(function, [kets(3, 4, 6), kets(6, 6), True])
    torch.manual_seed(0)
    torch.testing.assert_close(found, evaluate(function, [kets(3, 4, 6), kets(6, 6), False], upstream)[0])


def test_a_checkpointed_block_reads_an_evolved_state_the_same_way_twice():
    def function(x, u, v, call):
        rho = F.evolve(F.mix(x), u)
        return call(lambda: sum(F.measure(rho, v) for _ in range(20)) + F.purity(rho)[:, None])

    inputs = kets(30, 4, 16), kets(16, 16), kets(3, 16)
    found, upstream = evaluate(function, [*inputs, lambda block: checkpoint(block, use_reentrant=False)])
    for ours, plain in zip(found, evaluate(function, [*inputs, lambda block: block()], upstream)[0], strict=True):
        assert_rows_close(ours, plain.to(torch.promote_types(plain.dtype, torch.float64)))


@pytest.mark.parametrize(("tokens", "dim", "packs"), [(24, 12, True), (2, 100, False)])
def test_all_pairs(device, tokens, dim, packs):
    def function(a, b):
        return F.overlap(F.mix(a)[:, None], F.mix(b)[None])

    inputs = kets(20, tokens, dim), kets(30, tokens, dim)
    agree(
        function, lambda a, b: trace_of_product(textbook.mix(a)[:, None], textbook.mix(b)[None]), *inputs, device=device
    )
    if device == "cpu":
        formed = [sizes["batch"] for name, sizes in operations(function, *inputs) if name == "mixture_matrix"]
        assert sorted(formed) == [20, 30] * packs


@pytest.mark.parametrize("shape", [(40, 40), (300, 19)])
@pytest.mark.parametrize("condition", [1, 30, 1e3, 1e5, 1e9, torch.inf])
def test_constraints_hold_at_any_condition_number(shape, condition):
    rows, dim = shape
    singular = torch.logspace(0, -1, dim) ** torch.tensor(condition).log10() if condition > 1 else torch.ones(dim)
    matrix = (torch.linalg.qr(kets(rows, dim)).Q * singular) @ torch.linalg.qr(kets(dim, dim)).Q
    layer = ql.Channel(dim, rows, 1)
    with torch.no_grad():
        layer.offset.zero_()
        layer.offset.copy_(torch.view_as_real(matrix - layer.kraus))
    found = layer.kraus[0]
    torch.testing.assert_close(found.mH @ found, torch.eye(dim).cfloat(), rtol=0, atol=3e-6)
    if condition <= 1e3:
        agree(
            lambda offset: torch.func.functional_call(layer, {"offset": offset}, offset.new_ones(dim)).to_dense(),
            lambda offset: gram_schmidt_image(offset, rows, dim),
            layer.offset.detach(),
        )


@pytest.mark.parametrize(
    ("backend", "dtype"), [("native", torch.complex64), ("reference", torch.complex64), ("reference", torch.complex128)]
)
@pytest.mark.parametrize("smallest", [1, 1e-3])
def test_a_large_unitary_is_gram_schmidt_on_any_number_of_threads(backend, dtype, smallest):
    unitary, threads = torch.linalg.svd(kets(128, 128).cdouble()).U.to(dtype), torch.get_num_threads()
    triangle, upstream, gradients = torch.eye(128, dtype=dtype), kets(128, 128).to(dtype), []
    triangle[0, 1], triangle[1, 1] = 1, smallest  # ill-conditioned ones take Householder's way on every back end
    layer = ql.Unitary.from_matrix(unitary)
    layer.offset.data = torch.view_as_real(unitary @ triangle - torch.eye(128))
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            with ql.use_backend(backend):
                torch.testing.assert_close(layer.matrix, unitary, rtol=0, atol=2e-6 / smallest)
                gradients += torch.autograd.grad(layer.matrix, layer.offset, upstream)
    finally:
        torch.set_num_threads(threads)
    assert (gradients[0] - gradients[1]).norm() <= 1e-5 / smallest * gradients[0].norm()


@pytest.mark.parametrize("dim", [40, 100])
def test_a_matrix_of_rank_one_still_gives_a_unitary(dim):
    layer = ql.Unitary(dim)
    layer.offset.data = torch.view_as_real(1 - torch.eye(dim).cfloat())
    torch.testing.assert_close(layer.matrix.mH @ layer.matrix, torch.eye(dim).cfloat(), rtol=0, atol=1e-5)


def gram_schmidt_image(offset, rows, dim):
    origin = (torch.arange(rows)[:, None] % dim == torch.arange(dim)).to(offset.dtype)
    columns, triangle = torch.linalg.qr(torch.view_as_complex(offset)[0] + origin / origin.sum(0).sqrt())
    return textbook.outer((columns * triangle.diagonal().real.sign().detach()).sum(1)) / dim


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("real", [(False, False), (True, False), (True, True)], ids=str)
def test_a_product_of_two_matrices_is_read_and_mapped_one_side_at_a_time(real, seed):
    def ours(a, b, kraus, observables):
        joint = F.tensor_product(dense(a), dense(b))
        mapped = F.apply_channel(joint, kraus).to_dense().flatten(-2)
        marginal = F.measure(F.partial_trace(joint, (3, 2, 2), (2, 0)))
        return torch.cat([F.expectation(joint, observables), marginal, mapped.real, mapped.imag], -1)

    def formula(a, b, kraus, observables):
        joint = torch.einsum("...ij,...kl->...ikjl", *[hermitian_part(x + 0j) for x in (a, b)]).reshape(5, 2, 12, 12)
        mapped = channel(joint, kraus + 0j).flatten(-2)
        marginal = torch.einsum("...ijk->...ki", joint.diagonal(0, -2, -1).real.unflatten(-1, (3, 2, 2))).flatten(-2)
        return torch.cat([expected_values(joint, observables), marginal, mapped.real, mapped.imag], -1)

    a, b, kraus = kets(5, 1, 3, 3), kets(2, 4, 4), kets(2, 3, 12)
    with overrule.at_random(seed):
        inputs = a.real if real[0] else a, b.real if real[1] else b, kraus.real if real[1] else kraus
        agree(ours, formula, *inputs, hermitian(2, 12))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("batches", [((5, 1), (3,)), ((5,), (3, 1)), ((), (2, 3)), ((4, 1, 5), (3, 1))], ids=str)
@pytest.mark.parametrize("reader", ["expectation", "measure", "basis", "trace"])
def test_several_maps_of_the_same_states(reader, batches, seed):
    def ours(x, kraus, vectors, observables):
        rho = F.apply_channel(F.mix(x), kraus)
        if reader in ("expectation", "trace"):
            return F.expectation(rho, observables) if reader == "expectation" else rho.trace()
        return F.measure(rho, vectors if reader == "measure" else None)

    def formula(x, kraus, vectors, observables):
        rho = channel(textbook.outer(textbook.unit(x)).mean(-3), kraus)
        if reader in ("basis", "trace"):
            return rho.diagonal(0, -2, -1).real if reader == "basis" else rho.diagonal(0, -2, -1).real.sum(-1)
        return expected_values(rho, observables if reader == "expectation" else textbook.outer(textbook.unit(vectors)))

    with overrule.at_random(seed):
        agree(ours, formula, kets(*batches[0], 7, 6), kets(*batches[1], 2, 4, 6), kets(3, 4), hermitian(2, 4))


def test_a_reader_goes_back_through_each_head_so_that_no_head_meets_the_batch():
    rho, heads = dense(hermitian(5000, 1, 16)), kets(8, 16, 16)
    steps = operations(lambda: F.expectation(F.evolve(rho, heads), hermitian(2, 16)))
    products = [math.prod(sizes.values()) for name, sizes in steps if name in ("matmul", "einsum")]
    assert max(products) <= 2 * 5000 * 16**2 * 8 * 2
