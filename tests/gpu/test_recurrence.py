"""The scans on a full device, where a missing barrier would show, and their manners on the host."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import agree, assert_rows_close, evaluate, kets
from tests.contract.test_recurrence import flat
from tests.kernels.cases import DEVICE

# B, T, D, K, A
SIZES = [(300, 20, 16, 2, 27), (3, 2000, 4, 1, 2), (40, 9, 37, 3, 500), (5, 7, 64, 1, 3), (70_000, 3, 3, 2, 4)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("name", ["channel_scan", "hmm_filter"])
def test_right_and_repeats_bit_for_bit(name, sizes, sized):
    record, sizes = OPERATIONS[name], (*sized(*sizes[:2]), *sizes[2:])
    operands = record.sample(dict(zip(("batch", "tokens", "dim", "branches", "symbols"), sizes, strict=True)), ())

    def fused(*tensors):
        return flat(run(record, *tensors))

    with ql.use_backend("triton"):
        agree(fused, lambda *xs: flat(record.formula(*xs)), *operands, device=DEVICE)
        first, upstream = evaluate(fused, operands, device=DEVICE)
        assert all(map(torch.equal, evaluate(fused, operands, upstream, DEVICE)[0], first))


@pytest.mark.parametrize(("length", "dim"), [(50, 8), (12, 100), (3, 130)])
def test_the_functions_match_the_cpu_and_never_wait(gpu, length, dim):
    def function(x, kraus, vectors, outcomes, mask):
        states = F.recur(x[:, 0], kraus[0], x, mask)
        found, last = F.observe(x[:, 0], kraus, outcomes, mask)
        return torch.cat([F.measure(states, vectors).flatten(1), states.trace(), found, F.measure(last, vectors)], 1)

    kraus = torch.linalg.qr(kets(3 * dim, dim)).Q.reshape(3, 1, dim, dim)
    inputs = [kets(32, length, dim), kraus, kets(5, dim), torch.randint(3, (32, length)), torch.rand(32, length) < 0.8]
    found, upstream = evaluate(function, inputs, device="cuda")
    exact, _ = evaluate(function, [x.cdouble() if x.is_complex() else x for x in inputs], upstream)
    for ours, expected in zip(found, exact, strict=True):
        assert_rows_close(ours, expected, tolerance=3e-5)
    inputs = [x.cuda().requires_grad_(x.is_complex()) for x in inputs]
    model = ql.HiddenMarkov(3, dim).cuda()
    model.sample((2, 2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs).sum().backward()
        model.sample((2, 2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
