"""What holds for every state, whatever its sizes, scale and padding."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets
from tests.contract.kinds import dense

sizes = st.integers(1, 5)


@st.composite
def sequences(draw):
    """Two factors of each token, weights and a mask. The last token counts, so that no window is empty."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch = tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
    tokens = (*batch, draw(sizes))
    scale = 10.0 ** draw(st.integers(-15, 15))
    mask = torch.rand(tokens) < draw(st.floats(0, 1))
    mask[..., -1] = True
    weights = draw(st.sampled_from([None, "norm", torch.rand(tokens) + 0.01]))
    return scale * kets(*tokens, draw(sizes)), kets(*tokens, draw(sizes)), weights, mask


def assert_is_state(state):
    rho = dense(state)
    assert_close(rho, rho.mH)
    traces = rho.diagonal(0, -2, -1).sum(-1)
    assert_close(traces, torch.ones_like(traces))
    assert (torch.linalg.eigvalsh(rho) > -1e-6).all()


@given(sequences(), st.sampled_from([None, 5, (6, 40)]))
def test_every_operation_gives_a_state(sequence, window):
    x, y, weights, mask = sequence
    dims = x.shape[-1], y.shape[-1]
    dim = dims[0] * dims[1]
    assert_is_state(F.superpose(x, None, weights, mask))
    for tokens in (F.tensor_product(x, y).to_dense(), F.tensor_product(x, y), ql.Entanglement(*dims)(x, y)):
        rho = F.mix(tokens, weights, mask, window)
        for layer in (torch.nn.Identity(), ql.Unitary(dim), ql.Channel(dim, 3, dim), ql.Lindblad(dim, 2, 3.0)):
            assert_is_state(layer(rho))
        assert_is_state(F.partial_trace(rho, dims, [1]))
        assert_is_state(0.3 * rho + 0.7 * ql.DensityMatrix.from_state(kets(dim)))
        assert ((F.purity(rho) > 1 / dim - 1e-5) & (F.purity(rho) < 1 + 1e-5)).all()


@given(sequences(), st.sampled_from([None, 2]))
def test_global_phases_are_invisible(sequence, window):
    x, y, weights, mask = sequence
    vectors, gate = kets(4, x.shape[-1] * y.shape[-1]), kets(x.shape[-1], y.shape[-1])
    weights = weights if torch.is_tensor(weights) else None  # a softmax of huge norms magnifies their rounding

    def turned(z):
        return z * F.polar(torch.ones(1), 9 * torch.randn(*z.shape[:-1], 1))

    for join in (F.tensor_product, lambda x, y: F.entangle(x, y, gate)):
        rho, other = F.mix(join(x, y), weights, mask, window), F.mix(join(turned(x), turned(y)), weights, mask, window)
        assert_close(other.to_dense(), rho.to_dense())
        assert_close(F.measure(other, turned(vectors)), F.measure(rho, vectors))
    assert_close(dense(F.superpose(1j * x, None, weights, mask)), dense(F.superpose(x, None, weights, mask)))


@given(sequences())
def test_complete_measurements_give_probabilities(sequence):
    x, y, weights, mask = sequence
    dims = x.shape[-1], y.shape[-1]
    dim, rho = dims[0] * dims[1], F.mix(F.tensor_product(x, y), weights, mask)
    for layer in (
        ql.Measurement(dim, dim, True),
        ql.Measurement(dims, dim, True),
        ql.POVM(dim, 3),
        ql.POVM(dim, 30, 1),
    ):
        probabilities = layer(rho)
        assert (probabilities >= 0).all()
        assert_close(probabilities.sum(-1), torch.ones(rho.shape[:-2]))
