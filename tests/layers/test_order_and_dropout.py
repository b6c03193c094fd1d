import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import agree, evaluate, kets


@pytest.mark.parametrize("positions", [None, torch.tensor([3, 4000, -7, 90_000]), torch.tensor([[0.5], [2e3], [0]])])
def test_order_embedding_is_accurate_at_any_position(device, positions):
    layer, ids = (
        ql.ComplexOrderEmbedding(5, 19, padding_idx=0),
        torch.tensor([[1, 4, 1, 1], [2, 0, 1, 0], [4, 3, 3, 1]]),
    )

    def found(amplitude, phase, frequency, ids, positions):
        tables = {"amplitude": amplitude, "phase": phase, "frequency": frequency}
        return torch.func.functional_call(layer, tables, (ids, positions))

    def expected(amplitude, phase, frequency, ids, positions):
        places = torch.arange(4) if positions is None else positions
        angle = frequency.double()[ids] * places.double()[..., None] + phase[ids]
        return amplitude[ids] * (1j * angle).exp() * (ids != 0)[..., None]

    agree(found, expected, *torch.randn(3, 5, 19), ids, positions, device=device)


def test_order_embedding_starts_as_sinusoids_also_from_word_vectors():
    vectors = torch.randn(4, 2)
    layer = ql.ComplexOrderEmbedding.from_pretrained(vectors)
    angles = torch.arange(3)[:, None] * torch.tensor([1, 0.01])
    torch.testing.assert_close(layer(torch.tensor([3, 1, 3])), F.polar(vectors[[3, 1, 3]], angles))
    assert [name for name, x in layer.named_parameters() if x.requires_grad] == ["phase", "frequency"]


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((torch.tensor([5]),), IndexError, "ids"),
        ((torch.tensor(1),), ValueError, "ids"),
        ((torch.tensor([1, 2]), torch.arange(3)), ValueError, "positions"),
        ((torch.tensor([1, 2]), torch.tensor([True, False])), TypeError, "positions"),
        ((torch.tensor([1, 2]), 3), TypeError, "positions"),
    ],
)
def test_order_embedding_names_a_wrong_argument(arguments, error, name):
    with pytest.raises(error, match=name):
        ql.ComplexOrderEmbedding(5, 2)(*arguments)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: torch.compile(x, fullgraph=True, backend="aot_eager")])
def test_dropout_takes_both_parts_and_scales_the_rest(wrap):
    x = kets(100, 200)
    (output, gradient), upstream = evaluate(wrap(ql.KetDropout(0.25)), [x])
    kept = output != 0
    assert abs(kept.float().mean() - 0.75) < 0.01
    torch.testing.assert_close((output, gradient), (x * kept / 0.75, upstream * kept / 0.75))


def test_dropout_of_other_states_and_at_its_limits():
    x, layer = kets(50, 40), ql.KetDropout(0.5)
    assert set(layer(torch.ones(100)).tolist()) == {0, 2}
    assert all((factor == 0).any() for factor in layer(F.tensor_product(x, x)).factors)
    assert layer.eval()(x) is x and ql.KetDropout(0)(x) is x
    assert not ql.KetDropout(1)(x).any()
    with pytest.raises(TypeError, match="kets"):
        layer(F.mix(x))
    with pytest.raises(ValueError, match="p must"):
        ql.KetDropout(1.5)
