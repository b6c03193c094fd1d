"""Random shapes, strides and ids. The sanitizer build runs this too."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qlayers.ops.embedding.embedding import EMBEDDING
from qlayers.ops.embedding.embedding_bag import EMBEDDING_BAG
from qlayers.ops.embedding.unique_ids import UNIQUE_IDS
from qlayers.ops.pool.pool_segments import POOL_SEGMENTS
from qlayers.ops.tensor.einsum import EINSUM, shapes
from qlayers.ops.tensor.elementwise import ELEMENTWISE
from qlayers.runtime.programs import run
from qlayers.runtime.record import name_of
from tests.native.shapes import OPERATIONS, threads
from tests.records import REAL, check, make

LOOK_UPS = {
    "embedding": lambda tables, ids, mask: run(EMBEDDING, *tables, None, ids, None, mask, -1, 0.0),
    "embedding_bag": lambda tables, ids, mask: run(EMBEDDING_BAG, *tables, ids, None, mask, "given", -1, 0.0),
}


def every_other(x):
    return torch.stack([x, x], -1)[..., 0]


def transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x


def sizes(largest):
    return st.one_of(st.integers(0, 4), st.integers(0, largest))


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(max_examples=20)
@given(
    shape=st.tuples(sizes(30), sizes(40), sizes(70), sizes(70)),
    weighting=st.sampled_from(["given", "trace", "norm", "length"]),
    layout=st.sampled_from([torch.clone, every_other, transposed]),
    count=st.integers(1, 3),
    real=st.booleans(),
)
def test_random_shapes(level, operation, shape, weighting, layout, count, real):
    torch.manual_seed(sum(shape))
    with threads(count):
        # Rows of one or two random numbers can be nearly zero by chance, which no float32 code can resolve.
        check(
            *make(operation, *shape, weighting, real and operation in REAL),
            layout,
            tolerance=1e-5 if min(shape) > 2 else 1e-3,
        )


@pytest.mark.parametrize("look_up", LOOK_UPS.values(), ids=LOOK_UPS)
@given(ids=st.lists(st.one_of(st.integers(-2, 6), st.integers(-(2**63), 2**63 - 1)), min_size=1, max_size=4))
def test_ids_are_checked_before_memory_is_touched(look_up, ids):
    tables, ids = torch.ones(2, 5, 3, requires_grad=True), torch.tensor(ids)
    inside = (ids >= 0) & (ids < 5)
    if not inside.all():
        with pytest.raises(IndexError, match="num_embeddings"):
            look_up(tables, ids, None)
    look_up(tables, ids, inside).real.sum().backward()
    assert tables.grad[1].any(-1).nonzero().flatten().tolist() == ids[inside].unique().tolist()


@pytest.mark.parametrize("operation", ["mixture_matrix", "measure_kets", "measure_kets_via_matrix", "norms"])
@settings(max_examples=15)
@given(shape=st.tuples(sizes(30), sizes(40), sizes(70), sizes(70)), count=st.integers(1, 3))
def test_real_kets_and_padding(level, operation, shape, count):
    torch.manual_seed(sum(shape))
    record, (kets, *others), options = make(operation, *shape)
    kets = kets.real * (torch.rand(len(kets)) < 0.7).view(-1, *[1] * (kets.ndim - 1))
    with threads(count):
        check(record, [kets, *others], options, tolerance=1e-5 if min(shape) > 2 else 1e-3)


wild = st.one_of(st.integers(-2, 6), st.integers(-(2**63), 2**63 - 1))


@given(picks=st.lists(wild, max_size=5), offsets=st.lists(wild, max_size=3))
@settings(max_examples=200)
def test_picks_and_offsets_are_checked_before_memory_is_touched(picks, offsets):
    values, tensors = (
        torch.ones(5, 3, requires_grad=True),
        [torch.tensor(x, dtype=torch.long) for x in (picks, offsets)],
    )
    rows, places, count = run(UNIQUE_IDS, tensors[0], None, -1)
    assert sorted(rows[:count].tolist()) == sorted({pick for pick in picks if pick >= 0})
    assert [rows[place].item() for place in places if place >= 0] == [pick for pick in picks if pick >= 0]
    ordered = offsets == sorted(offsets) and offsets[:1] == [0] and offsets[-1] <= len(picks)
    refused = offsets and not (ordered and max(picks, default=0) < 5)
    with pytest.raises((IndexError, ValueError)) if refused else contextlib.nullcontext():
        run(POOL_SEGMENTS, values, None, tensors[0], None, tensors[1], "trace", False).sum().backward()


@pytest.mark.parametrize(
    "equation", ["abc,ade->abdce", "abc*,acd->abd", "abcd,cd*->ab", "abc->acb", "ab->abb", "abcb->ac", "bc,ad->abcd"]
)
@settings(max_examples=10)
@given(batch=sizes(70), sides=st.tuples(*[st.integers(1, 5)] * 4), real=st.tuples(st.booleans(), st.booleans()))
def test_sums_over_a_batch_of_tiny_tensors(level, equation, batch, sides, real):
    torch.manual_seed(batch)
    terms, known = equation.replace("*", "").split("->")[0].split(","), dict(zip("abcde", (batch, *sides), strict=True))
    dtypes = [torch.float32 if flag else torch.complex64 for flag in real[: len(terms)]]
    operands = [torch.randn([known[x] for x in term], dtype=dtype) for term, dtype in zip(terms, dtypes, strict=True)]
    letters = len(set(equation) & set(known))
    options = equation, (batch, *sides)[:letters], 0.5, "complex64" if torch.complex64 in dtypes else "float32"
    check(EINSUM, [*operands, None][:2], options, tolerance=1e-5 if batch > 2 else 1e-3)


@pytest.mark.parametrize(
    "equation",
    ["abc->acb", "abc*->cab", "abc->bac", "abc,ab*->abc", "ac*,b->abc", "abc,ac*->ab", "abc->ab", "ab,c->ab"],
)
@settings(max_examples=12)
@given(sides=st.tuples(*[st.integers(1, 40)] * 3), real=st.tuples(*[st.booleans()] * 3), count=st.integers(1, 3))
def test_products_and_transposes_of_rows(level, equation, sides, real, count):
    torch.manual_seed(sum(sides))
    *dtypes, result = [torch.float32 if flag else torch.complex64 for flag in real]
    options = equation, sides, -0.5, name_of(result)
    operands = [torch.randn(shapes(*options)[name], dtype=dtypes[i]) for i, name in enumerate(EINSUM.operands)]
    with threads(count):
        found = run(EINSUM, operands[0], operands[1] if "," in equation else None, *options)
    wide = [x.to(torch.complex128) for x in operands]
    expected = EINSUM.formula(wide[0], wide[1] if "," in equation else None, *options[:3], "complex128")
    torch.testing.assert_close(
        found, (expected if result.is_complex else expected.real).to(result), rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("equation", ["abcd->acbd", "abcd*->dbca", "abdb->adb", "ac->abcd", "abcd->bacd"])
@settings(max_examples=12)
@given(
    batch=st.sampled_from([1, 7, 600, 5000]),
    sides=st.tuples(*[st.integers(1, 9)] * 3),
    real=st.tuples(st.booleans(), st.booleans()),
    count=st.integers(1, 3),
)
def test_short_axes_are_rearranged_exactly(level, equation, batch, sides, real, count):
    dtype, result = [torch.float32 if flag else torch.complex64 for flag in real]
    options = equation, (batch, *sides), 2.0, name_of(result)
    operand = torch.randn(shapes(*options)["first"], dtype=dtype)
    with threads(count):
        assert torch.equal(run(EINSUM, operand, None, *options), EINSUM.formula(operand, None, *options))


def test_logarithms_keep_their_digits_at_every_magnitude(level):
    values = torch.cat([torch.logspace(-44, 38, 4001), torch.linspace(0.5, 2, 4001), torch.tensor([0, torch.inf])])
    torch.testing.assert_close(run(ELEMENTWISE, values, "log"), values.double().log().float(), rtol=2.4e-7, atol=0)
