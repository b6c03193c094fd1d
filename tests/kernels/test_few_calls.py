"""The routes that a GPU takes to save calls give what the usual ones give. Here any device is made to take them."""

import contextlib
from unittest import mock

import pytest
import torch

import qlayers as ql
import qlayers.functional as Q
from qlayers.ops.linalg.matmul import matmul
from qlayers.runtime import plan
from qlayers.runtime.tensors import runs_eagerly
from tests.benchmarks.blocks import JOBS


@contextlib.contextmanager
def counting_calls(counts):
    with (
        mock.patch.object(plan, "counts_calls", lambda tensor: counts and runs_eagerly(tensor)),
        mock.patch("qlayers.layers.embedding._ComplexTable._every_slot_is_cheaper", lambda *_: counts),
    ):
        yield


def assert_routes_agree(call, leaves):
    found = []
    for counts in (False, True):
        with counting_calls(counts):
            output = call()
            upstream = torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)
            found.append([output, *torch.autograd.grad(output, leaves, upstream)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def leaf(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


@pytest.mark.parametrize("name", [name for name, maker in JOBS.items() if maker.trains and name != "attention"])
def test_whole_jobs(name):
    job = JOBS[name](tiny=True)
    assert_routes_agree(job.ours, job.leaves)


@pytest.mark.parametrize("dtypes", [(torch.complex64,) * 2, (torch.float32,) * 2, (torch.complex64, torch.float32)])
@pytest.mark.parametrize(
    "batches",
    [
        ((), ()),
        ((2,), ()),
        ((), (2,)),
        ((2,), (2,)),
        ((1,), (1,)),
        ((2,), (1,)),
        ((1,), (2,)),
        ((2, 3), (2, 3)),
        ((2, 3), (2, 1)),
        ((2, 3), (1, 3)),
        ((2, 1), (1, 3)),
        ((0, 3), (0, 1)),
        ((2, 0), (2, 1)),
    ],
)
def test_products_broadcast(batches, dtypes):
    left, right = leaf(*batches[0], 4, 5, dtype=dtypes[0]), leaf(*batches[1], 3, 5, dtype=dtypes[1])
    assert_routes_agree(lambda: matmul(left, right.mH), [left, right])


def test_real_products_ignore_autocast():
    left, right = leaf(4, 5, dtype=torch.float32), leaf(5, 3, dtype=torch.float32)
    with counting_calls(True), torch.autocast("cpu"):
        found = matmul(left, right)
    torch.testing.assert_close(found, left @ right)


@pytest.mark.parametrize("layout", ["plain", "shared", "windows", "offsets"])
@pytest.mark.parametrize("weighting", [None, "norm", "given"])
@pytest.mark.parametrize("padding", [None, 0])
def test_every_slot_of_a_table(layout, weighting, padding):
    torch.manual_seed(0)
    layer = ql.ComplexEmbeddingMixture(7, 4, padding, window=(1, 2) if layout == "windows" else None)
    torch.nn.init.normal_(layer.amplitude), torch.nn.init.normal_(layer.phase)
    ids, mask, vectors = torch.randint(7, (3, 5)), torch.rand(3, 5) < 0.7, leaf(6, 4)
    mask[1] = False
    ids = ids[:1] if layout == "shared" else ids.masked_fill(~mask, 99)
    weights = torch.rand(3, 5).masked_fill(~mask, torch.nan).requires_grad_()
    leaves = [*layer.parameters(), vectors, *[weights] * (weighting == "given")]

    def call():
        arguments, offsets = [ids, weights if weighting == "given" else weighting, mask], None
        if layout == "offsets":
            arguments = [x.flatten() if isinstance(x, torch.Tensor) else x for x in arguments]
            offsets = torch.tensor([0, 4, 4, 11])
        return Q.measure(layer(*arguments, offsets=offsets), vectors)

    assert_routes_agree(call, leaves)


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)])
def test_matrices_with_any_batch(batch):
    torch.manual_seed(0)
    kets, kraus, ket, povm = leaf(*batch, 9, 8), leaf(3, 5, 8), leaf(4), ql.POVM(8, 3)

    def call():
        rho = Q.mix(kets)
        part, (left, probability) = Q.partial_trace(rho, (2, 4), 0), Q.condition(rho, ket, (2, 4), 1)
        found = Q.apply_channel(rho, kraus).to_dense(), part.to_dense(), Q.purity(part), left.to_dense(), probability
        return torch.cat([x.flatten() for x in (*found, Q.entropy(left), Q.overlap(rho, rho), povm(rho))])

    assert_routes_agree(call, [kets, kraus, ket, povm.offset])


def test_a_gpu_sorts_out_the_distinct_words_only_of_large_batches():
    layer = ql.ComplexEmbeddingMixture(30000, 768, device="meta")
    with mock.patch.multiple(plan, counts_calls=lambda _: True, kind_of=lambda _: "data-centre GPU"):
        choices = [layer._every_slot_is_cheaper(torch.empty(batch, 128, device="meta")) for batch in (8, 1024)]
    assert choices == [True, False]
