"""Mistakes that would pass in silence: matrices read as kets, states whose tensors change, offsets read as weights."""

import copy

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets
from tests.contract.kinds import KINDS, MIXED, dense

D = 4
OTHER = torch.arange(1.0, D + 1)
TAKERS = {
    "unit": F.unit,
    "superpose": F.superpose,
    "mix": F.mix,
    "stack": lambda x: F.stack([x, x]),
    "from_state": ql.DensityMatrix.from_state,
    "measure": lambda x: F.measure(x, torch.eye(D)),
    "expectation": lambda x: F.expectation(x, torch.eye(D)[None]),
    "overlap": lambda x: F.overlap(OTHER, x),
    "fidelity": lambda x: F.fidelity(x, OTHER),
    "trace_distance": lambda x: F.trace_distance(OTHER, x),
    "evolve": lambda x: F.evolve(x, torch.eye(D)),
    "apply_channel": lambda x: F.apply_channel(x, torch.eye(D)[None]),
    "lindblad_step": lambda x: F.lindblad_step(x, torch.eye(D), torch.eye(D)[None], 0.1),
    "partial_trace": lambda x: F.partial_trace(x, (2, 2), [0]),
    "entanglement_entropy": lambda x: F.entanglement_entropy(x, (2, 2)),
    "tensor_product": lambda x: F.tensor_product(OTHER, x),
    "entangle": lambda x: F.entangle(x, OTHER, torch.eye(D)),
    "Measurement": lambda x: ql.Measurement(D, 3)(x),
    "POVM": lambda x: ql.POVM(D, 3)(x),
    "Channel": lambda x: ql.Channel(D, D, 2)(x),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_a_bare_density_matrix_is_refused(take):
    matrices = F.mix(kets(3, 5, D)).to_dense()
    for bare in (matrices, matrices[0], torch.eye(D) / D):
        with pytest.raises(ValueError, match="from_dense"):
            take(bare)
    by_hand = ql.ProductState((matrices,)), ql.ProductState((torch.eye(D) / D,))
    for meant in (2 * matrices, *by_hand, kets(3, D, D), torch.eye(D)):
        take(meant)


def test_a_compiled_graph_refuses_it_and_keeps_its_dynamic_shapes():
    torch.compiler.reset()
    fast = torch.compile(lambda x: F.measure(x, torch.eye(D)), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="from_dense"):
        fast(torch.eye(D) / D)
    program = torch.export.export(ql.Measurement(D, 3), (kets(7, D),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert program.module()(kets(D, D)).shape == (D, 3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "kets" not in kind])
def test_a_state_keeps_its_value_or_says_why_not(kind, mode):
    with mode():
        for position in range(len(KINDS[kind].inputs())):
            inputs = KINDS[kind].inputs()
            state = KINDS[kind].build(*inputs)
            expected = dense(state).clone()
            inputs[position].copy_(
                inputs[position].flip(-1).logical_not()
                if inputs[position].dtype == torch.bool
                else 3 + inputs[position]
            )
            for read in (dense, lambda x: dense(x[:]), lambda x: dense(copy.deepcopy(x)), lambda x: dense(x.detach())):
                try:
                    found = read(state)
                except RuntimeError as error:
                    assert "in place" in str(error)
                else:
                    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_state_made_of_a_parameter_outlives_a_step(fused):
    parameter = torch.nn.Parameter(torch.randn(3, D))
    layer = ql.Entanglement(D, D)
    states = F.mix(torch.view_as_complex(layer.weight)[:3]), layer(parameter, parameter)
    expected = [dense(state).detach() for state in states]
    sum(dense(state).real.square().sum() for state in states).backward()
    torch.optim.Adam([parameter, layer.weight], 1.0, fused=fused).step()
    torch.testing.assert_close([dense(state) for state in states], expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "kets" not in kind])
def test_a_state_made_under_no_grad_sends_no_gradient(kind):
    inputs = [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in KINDS[kind].inputs()]
    with torch.no_grad():
        state = KINDS[kind].build(*inputs)
    assert not dense(state).requires_grad


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_offsets_are_not_read_as_weights(dtype):
    bag, ids = ql.ComplexEmbeddingBag(10, D), torch.tensor([3, 5, 7])
    for offsets in ([0, 1, 2], [0], [0, 2]):
        with pytest.raises(TypeError, match="offsets"):
            bag(ids, torch.tensor(offsets, dtype=dtype))
    counts = torch.tensor([[2, 1, 1]], dtype=dtype)
    torch.testing.assert_close(bag(ids[None], counts)[0], bag(ids, counts[0].float()))


@pytest.mark.parametrize("kind", MIXED)
def test_nor_does_one_derived_under_no_grad(kind):
    state = MIXED[kind].build(
        *[x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in MIXED[kind].inputs()]
    )
    for source in (state, 0.5 * state):
        leaves = [x for x in source.tensors if x is not None and x.requires_grad]
        source.to_dense()
        with torch.no_grad():
            derived = [2 * source, -source, source / 2, source[0], source[:, :2], source.unbind()[1], source + source]
            derived += [F.partial_trace(source, (2, 3), 0), F.evolve(source, torch.eye(6)), F.mix(source)]
        for each in derived:
            total = each.to_dense().abs().sum() + 0 * torch.zeros((), requires_grad=True)
            assert all(x is None for x in torch.autograd.grad(total, leaves, allow_unused=True))


def test_a_compiled_reader_sees_a_change_in_place():
    x, layer = kets(2, 3, D), ql.Measurement(D, 5)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    compiled(F.mix(x))
    x.mul_(1j)
    state = F.mix(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(state), layer(state))
    x.copy_(kets(2, 3, D))
    with pytest.raises(RuntimeError, match="in place"):
        compiled(state)


def test_a_read_under_autocast_leaves_later_reads_exact():
    x, unitary = kets(64, 40, 32), torch.linalg.qr(kets(32, 32)).Q
    state = F.evolve(F.mix(x), unitary)
    with torch.autocast("cpu"):
        F.purity(state)
        rough = F.mix(x).to_dense()
    torch.testing.assert_close(state.to_dense(), F.evolve(F.mix(x), unitary).to_dense(), rtol=0, atol=1e-7)
    with pytest.raises(ValueError, match="from_dense"):
        F.measure(rough, kets(3, 32))


@pytest.mark.parametrize("weights", [None, "norm", torch.rand(1, 3, 3)], ids=["equal", "norm", "given"])
@pytest.mark.parametrize("spelling", ["broadcast", "expanded", "matrices"])
def test_a_shared_nan_stays_out_of_the_mixtures_that_mask_it(device, spelling, weights):
    x, vectors, mask = kets(1, 1, 3, D).to(device), kets(5, D).to(device), torch.ones(1, 3, 3, device=device).tril() > 0
    if spelling == "matrices" and isinstance(weights, str):
        weights = None

    def read(x):
        tokens = {"broadcast": x, "expanded": x.expand(1, 3, 3, D), "matrices": ql.DensityMatrix.from_state(x)}
        state = F.mix(tokens[spelling], weights.to(device) if torch.is_tensor(weights) else weights, mask)
        return torch.cat([F.measure(state, vectors), F.purity(state)[..., None]], -1)[0]

    found = read(x.index_fill(2, torch.tensor(2, device=device), torch.nan))
    torch.testing.assert_close(found[:2], read(x)[:2])
    assert found[2].isnan().all()


def test_a_nan_at_a_position_that_does_not_compete_reaches_no_gradient(device):
    x, vectors = kets(2, 4, D).to(device), kets(5, D).to(device).requires_grad_()
    over = (torch.arange(4, device=device) < 3).expand(2, 4)
    found, expected = (
        torch.autograd.grad(F.measure(F.mix(each, window=1), vectors, max_over=over).sum(), vectors)
        for each in (torch.where(over[..., None], x, torch.nan), x)
    )
    torch.testing.assert_close(found, expected)
