"""One table of every layer, in a small model, with inputs of any batch size and length."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import qlayers as ql
from qlayers import functional as F
from tests.dropin.inputs import D, E, G, V, ids, kets, matrix, mixture, product, tokens, two_kets, weights_and_mask

# The layer's type, its arguments, and a maker of its inputs.
CASES = {
    "embedding": (ql.ComplexEmbedding, (V, D, 0), lambda *sizes: (ids(*sizes),)),
    "bag": (ql.ComplexEmbeddingBag, (V, D, 0), lambda *sizes: (ids(*sizes), *weights_and_mask(*sizes))),
    "words": (ql.ComplexEmbeddingMixture, (V, D, 0), lambda *sizes: (ids(*sizes), *weights_and_mask(*sizes))),
    "superposition": (
        ql.Superposition,
        (),
        lambda *sizes: (torch.randn(*sizes, D), torch.randn(*sizes, D), *weights_and_mask(*sizes)),
    ),
    "mixture": (ql.Mixture, (), tokens),
    "window": (ql.Mixture, (3,), tokens),
    "measurement": (ql.Measurement, (D, G), mixture),
    "orthonormal": (ql.Measurement, (D, G, True), matrix),
    "product": (ql.Measurement, ((D, E), G), product),
    "orthonormal_product": (ql.Measurement, ((D, E), G, True), product),
    "entanglement": (ql.Entanglement, (D, E), two_kets),
    "unitary": (ql.Unitary, (D,), mixture),
    "channel": (ql.Channel, (D, E, 3), mixture),
    "lindblad": (ql.Lindblad, (D, 2), mixture),
    "povm": (ql.POVM, (D, 3), mixture),
    "order": (ql.ComplexOrderEmbedding, (V, D, 0), lambda *sizes: (ids(*sizes),)),
    "dropout": (
        ql.KetDropout,
        (0.0,),
        lambda *sizes: (kets(*sizes, D),),
    ),  # these tests repeat calls, so none is random
    "attention": (ql.OverlapAttention, (D, 2), lambda *sizes: tuple(torch.randn(*sizes, D) for _ in range(3))),
    "rnn": (ql.DensityRNN, (D,), lambda *sizes: (kets(*sizes, D), weights_and_mask(*sizes)[1])),
    "markov": (ql.HiddenMarkov, (G, D, 2), lambda *sizes: (ids(*sizes) % G, weights_and_mask(*sizes)[1])),
    "circuit": (ql.Circuit, (3, 2), lambda *sizes: (torch.randn(*sizes, 3),)),
    "readout": (ql.PauliReadout, ("xyz",), lambda *sizes: (kets(*sizes, 4),)),  # its D outputs are read as a ket
}
HEADLESS = (ql.Measurement, ql.POVM, ql.OverlapAttention, ql.HiddenMarkov)  # their output is not a state
WEIGHTLESS = ("superposition", "mixture", "window", "dropout", "readout")
LEARNED = [name for name in CASES if name not in WEIGHTLESS]


def make_layer(name, **factory):
    layer_type, arguments, _ = CASES[name]
    return layer_type(*arguments, **factory)


def make_inputs(name, batch=3, length=7):
    return CASES[name][2](batch, length)


class Output(nn.Module):
    """What a layer returns, or the first of several things."""

    def forward(self, returned):
        return returned[0] if isinstance(returned, tuple) else returned


class Model(nn.Module):
    """A layer whose output, if it is a state, crosses into a measurement."""

    def __init__(self, name):
        super().__init__()
        self.layer = make_layer(name)
        measures = isinstance(self.layer, HEADLESS)
        dim = {"entanglement": D * E, "channel": E, "circuit": 8}.get(name, D)
        self.head = Output() if measures else ql.Measurement(dim, G)

    def forward(self, *inputs):
        return self.head(self.layer(*inputs))


class Everything(nn.Module):
    """Every layer in one model, from ids `[B, L]` to `[B, 2]`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: make_layer(name) for name in CASES})
        self.second = ql.ComplexEmbeddingBag(V, E)
        self.reduced = ql.Measurement(E, G)
        self.linear = nn.Linear(6 * G + 12, 2)

    def forward(self, words):
        layers, mask = self.layers, words != 0
        embedded = layers.embedding(words)
        embedded = (
            embedded
            + layers.attention(*[embedded.real.transpose(0, 1)] * 3, ~mask)[0].transpose(0, 1) * mask[..., None]
        )
        rho = layers.lindblad(layers.unitary(layers.mixture(embedded, "norm", mask)))
        pair = layers.superposition(embedded), self.second(words)
        features = [
            layers.measurement(
                layers.window(embedded + layers.dropout(layers.order(words))) + layers.rnn(embedded, mask)
            ).mean(1),
            layers.orthonormal(layers.bag(words)),
            layers.product(layers.entanglement(*pair)),
            layers.orthonormal_product(F.tensor_product(*pair)),
            layers.povm(rho) + layers.markov(words % G, mask).mean(1, True),
            layers.measurement(rho) + layers.measurement(layers.words(words)),
            self.reduced(layers.channel(rho)),
            layers.readout(layers.circuit(pair[0].real[:, :3])),
        ]
        return self.linear(torch.cat(features, -1))


def is_number(x):
    return x.is_floating_point() or x.is_complex()


def map_numbers(function, inputs):
    return pytree.tree_map(lambda x: function(x) if is_number(x) else x, inputs)


def widened(inputs):
    return map_numbers(lambda x: x.to(torch.complex128 if x.is_complex() else torch.float64), inputs)


def loss_of(output):
    """A loss that weighs the entries unequally, since probabilities may have a constant sum."""
    return (output * torch.linspace(-1, 2, output.shape[-1], dtype=output.dtype, device=output.device)).sin().sum()


def step(model, inputs, call=None):
    """The output of `call`, by default the model, and the gradients of the parameters and inputs."""
    inputs = map_numbers(lambda x: x.detach().requires_grad_(), inputs)
    model.zero_grad()
    output = (model if call is None else call)(*inputs)
    loss_of(output).backward()
    leaves = [*model.parameters(), *filter(is_number, pytree.tree_leaves(inputs))]
    return [output.detach(), *(leaf.grad for leaf in leaves)]


def assert_close(found, expected, tolerance=2e-5):
    """Compare the tensors of two pytrees by ‖error‖ / ‖expected‖. Both sides may err by the contract's 1e-5."""
    pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True)
    for position, (first, second) in enumerate(pairs):
        assert first.shape == second.shape, position
        error, size = (first.detach() - second.detach()).norm(), second.detach().norm()
        assert error <= tolerance * size, f"tensor {position} errs by {error:.3g} in {size:.3g}"


def assert_equal(found, expected):
    torch.testing.assert_close(pytree.tree_leaves(found), pytree.tree_leaves(expected), rtol=0, atol=0)
