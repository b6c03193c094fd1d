"""`ket_filter` against `hmm_filter`, and streams that are fed to either in chunks."""

import pytest
import torch

from qlayers import functional as F
from qlayers.ops.sequence.channel_scan import repacked
from qlayers.ops.sequence.hmm_filter import HMM_FILTER
from qlayers.ops.sequence.ket_filter import KET_FILTER
from qlayers.runtime.programs import run
from tests.contract.harness import evaluate, kets
from tests.overrule import at_random
from tests.records import joined, real_dtypes

pytestmark = pytest.mark.parametrize("real", [True, False], ids=["real", "complex"])


def sample(record, real, tokens, dim=3):
    sizes = {"batch": 2, "tokens": tokens, "dim": dim, "branches": 2, "symbols": 3}
    return record.sample(sizes, (), real_dtypes(record, ()) if real else None)


def projector(kets):
    return repacked(kets.unsqueeze(-1) * kets.conj().unsqueeze(-2))


def as_kets(*operands):
    found, last = run(KET_FILTER, *operands)
    return joined([found, projector(last)])


def as_matrices(kraus, start, *steps):
    return joined(HMM_FILTER.formula(kraus[:, None], projector(start / start.norm(dim=-1, keepdim=True)), *steps))


def test_a_ket_gives_what_its_matrix_gives(device, real):
    kraus, start, outcomes, mask = sample(KET_FILTER, real, 6)
    outcomes[~mask] = 99
    found, upstream = evaluate(as_kets, [kraus, start, outcomes, mask], device=device)
    torch.testing.assert_close(
        found, evaluate(as_matrices, [kraus, start, outcomes, mask], upstream)[0], rtol=1e-5, atol=1e-6
    )
    for length in (1e-200, 1e200):
        torch.testing.assert_close(
            evaluate(as_kets, [kraus, start * length, outcomes, mask], device=device)[0][0], found[0]
        )


def test_an_impossible_outcome_leaves_a_zero_ket_and_sends_no_gradient(device, real):
    """Rotated projectors are orthogonal only to within their rounding."""
    kraus, start, _, _ = sample(KET_FILTER, real, 1)
    basis = torch.linalg.qr(kraus[0])[0]
    operands = [
        basis.mT.unsqueeze(-1) * basis.mH.unsqueeze(-2),
        start,
        torch.tensor([[0, 0, 1, 1], [2, 2, 2, 2]]),
        None,
    ]
    found, last = run(KET_FILTER, *[x if x is None else x.to(device) for x in operands])
    assert found.isinf().tolist() == [[False, False, True, True], [False] * 4]
    assert not last[0].any()
    upstream = torch.where(found.isinf().cpu(), torch.nan, 1.0)
    gradients = evaluate(lambda *xs: run(KET_FILTER, *xs)[0], operands, upstream, device)[0][1:]
    possible = [*operands[:3], found.isfinite().cpu()]
    expected = evaluate(lambda *xs: run(KET_FILTER, *xs)[0], possible, torch.ones(2, 4), device)[0][1:]
    torch.testing.assert_close(gradients, expected)
    assert run(KET_FILTER, *[x.to(device) for x in (kraus, start * 0, operands[2])], None)[0].isinf().all()


@pytest.mark.parametrize("record", [HMM_FILTER, KET_FILTER], ids=lambda record: record.name)
def test_a_stream_in_chunks_equals_the_stream_whole(backend, device, real, record):
    kraus, start, outcomes, mask = (x.to(device) for x in sample(record, real, 7))
    mask[:, 3] = False
    whole, pieces = run(record, kraus, start, outcomes, mask), []
    for chunk in zip(outcomes.split([3, 1, 3], -1), mask.split([3, 1, 3], -1), strict=True):
        found, start = run(record, kraus, start, *chunk)
        pieces.append(found)
    tolerance = 1e-13 if backend == "reference" else 0
    torch.testing.assert_close((torch.cat(pieces, -1), start), whole, rtol=tolerance, atol=tolerance)
    assert start.dtype.to_real() == torch.float64


def observed(real, branches=2):
    dtype = torch.float32 if real else torch.complex64
    kraus, outcomes = torch.randn(3, branches, 6, 6, dtype=dtype) / 6, torch.randint(3, (2, 4))
    return F.observe(torch.randn(6, dtype=dtype), kraus, outcomes)[1], kraus, outcomes


@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_the_last_state_is_read_with_entangled_vectors(real, branches, seed):
    last = observed(real, branches)[0]
    vectors = F.entangle(kets(5, 2), kets(5, 3), kets(2, 3))
    with at_random(seed):
        torch.testing.assert_close(F.measure(last, vectors), F.measure(last, vectors.to_dense()))


def test_a_stream_stacked_with_a_state_of_another_trace_is_scaled_to_trace_one(real):
    last, kraus, outcomes = observed(real)
    found, _ = F.observe(F.stack([last, 3 * last]), kraus, outcomes)
    torch.testing.assert_close(found, F.observe(last, kraus, outcomes)[0].expand(2, -1, -1))
