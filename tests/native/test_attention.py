"""Attention's two layouts at each SIMD level, across their blocks, spans and threads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qlayers.ops.sequence.attention import ATTENTION
from tests.contract.test_attention import sample
from tests.native.shapes import threads
from tests.records import check

OPTIONS = st.tuples(st.sampled_from(["overlap", "dot"]), st.booleans())
TILES = st.tuples(st.integers(1, 3), st.integers(0, 140), st.integers(0, 110), st.integers(0, 70), st.integers(0, 70))
LANES = st.tuples(st.sampled_from([13, 16, 31]), *[st.integers(0, 11)] * 2, *[st.integers(0, 19)] * 2)


@settings(max_examples=15)
@given(sizes=TILES | LANES, options=OPTIONS, real=st.booleans(), left_out=st.sets(st.sampled_from([4, 5])))
def test_random_shapes(level, sizes, options, real, left_out):
    torch.manual_seed(sum(sizes))
    operands = [None if place in left_out else x for place, x in enumerate(sample(*sizes, real))]
    with threads(1 + sum(sizes) % 3):
        check(ATTENTION, operands, options, tolerance=1e-5 if min(sizes[1:]) > 2 else 1e-3)


@pytest.mark.parametrize(("positions", "causal"), [(130, False), (600, True)])
def test_threads_share_one_long_sequence_and_repeat_bit_for_bit(positions, causal):
    operands = sample(1, positions, 1000, 67, 19)
    operands[-1][:, 470:970] &= causal  # a whole span of keys is padding

    def results():
        torch.manual_seed(1)
        return check(ATTENTION, operands, ("overlap", causal))

    with threads(3):
        assert all(map(torch.equal, results(), results()))
