"""Stored checkpoints must load, and give the same outputs, in every later release. Never rewrite one.

`python -m tests.dropin.test_checkpoints FILE [LAYER ...]` writes a new file, with outputs from the float64 reference.
"""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import assert_close, kets, widened

STORED = sorted(Path(__file__).with_name("checkpoints").glob("*.safetensors"))
# Kept apart from the table of cases, which may change. Entries here may be added, never altered.
LAYERS = {
    "embedding": (lambda: ql.ComplexEmbedding(7, 6, 0), lambda x: (x["ids"],)),
    "bag": (lambda: ql.ComplexEmbeddingBag(7, 6, 0), lambda x: (x["ids"], "norm")),
    "words": (lambda: ql.ComplexEmbeddingMixture(7, 6, 0), lambda x: (x["ids"], "norm")),
    "order": (lambda: ql.ComplexOrderEmbedding(7, 6, 0), lambda x: (x["ids"],)),
    "dropout": (lambda: ql.KetDropout(0.5).eval(), lambda x: (x["kets"],)),
    "superposition": (ql.Superposition, lambda x: (x["kets"], None, x["weights"])),
    "mixture": (ql.Mixture, lambda x: (x["kets"], x["weights"])),
    "window": (lambda: ql.Mixture(2), lambda x: (x["kets"], x["weights"])),
    "measurement": (lambda: ql.Measurement(6, 5), lambda x: (F.mix(x["kets"]),)),
    "orthonormal": (lambda: ql.Measurement(6, 5, True), lambda x: (x["kets"],)),
    "product": (lambda: ql.Measurement((2, 3), 5), lambda x: (x["kets"],)),
    "orthonormal_product": (lambda: ql.Measurement((2, 3), 5, True), lambda x: (x["kets"],)),
    "entanglement": (lambda: ql.Entanglement(2, 4), lambda x: (x["kets"][..., :2], x["kets"][..., 2:])),
    "unitary": (lambda: ql.Unitary(6), lambda x: (x["kets"],)),
    "channel": (lambda: ql.Channel(6, 4, 3), lambda x: (F.mix(x["kets"]),)),
    "lindblad": (lambda: ql.Lindblad(6, 2, 0.1, 2), lambda x: (F.mix(x["kets"]),)),
    "attention": (lambda: ql.OverlapAttention(6, 2), lambda x: (x["kets"].real, x["kets"].imag, x["kets"].real)),
    "cross_attention": (
        lambda: ql.OverlapAttention(6, 2, bias=False, kdim=3, vdim=4),
        lambda x: (x["kets"].real, x["kets"].imag[..., :3], x["kets"].real[..., :4]),
    ),
    "povm": (lambda: ql.POVM(6, 3, 4), lambda x: (F.mix(x["kets"]),)),
    "rnn": (lambda: ql.DensityRNN(6, 2), lambda x: (x["kets"],)),
    "markov": (lambda: ql.HiddenMarkov(7, 6, 2), lambda x: (x["ids"],)),
    "circuit": (lambda: ql.Circuit(4, 4), lambda x: (x["kets"].real[..., :4],)),
    "circuit_reupload": (lambda: ql.Circuit(3, 2, reupload=True, ranges=[2, 2]), lambda x: (x["weights"],)),
    "readout": (lambda: ql.PauliReadout("zxy"), lambda x: (x["kets"][..., :4],)),
}


def output_of(name, layer, inputs):
    output = layer(*LAYERS[name][1](inputs))
    output = output[0] if isinstance(output, tuple) else output
    return (output if torch.is_tensor(output) else output.to_dense()).detach()


def section(tensors, prefix):
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stored_checkpoint_gives_the_stored_output(name):
    holders = [tensors for tensors in map(load_file, STORED) if f"outputs.{name}" in tensors]
    assert holders, "store a checkpoint of this layer in a new file"
    for tensors in holders:
        layer = LAYERS[name][0]()
        layer.load_state_dict(section(tensors, f"layers.{name}."))
        assert_close(output_of(name, layer, section(tensors, "inputs.")), tensors[f"outputs.{name}"])


def test_every_layer_is_stored_and_its_keys_are_documented():
    layers = [make() for make, _ in LAYERS.values()]
    exported = [getattr(ql, name) for name in ql.__all__]
    assert {type(layer) for layer in layers} == {
        x for x in exported if isinstance(x, type) and issubclass(x, nn.Module)
    }
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    sizes = {"V": 7, "D": 6, "G": 5, "D1": 2, "D2": 3, "D_out": 4, "K": 3, "J": 2, "R": 4, "H": 2, "n": 4, "N": 2}
    documented = set()
    for call, entries in re.findall(r"^\| `(\w+\(.*?\))` \| (.*?) \|", page, re.MULTILINE):
        layer = eval(call, vars(ql) | sizes)
        shapes = {key: eval(shape, dict(sizes)) for key, shape in re.findall(r"`(\w+) (\[.*?\])`", entries)}
        assert shapes == {key: list(x.shape) for key, x in layer.state_dict().items()}, call
        documented.add(type(layer))
    assert documented == {type(layer) for layer in layers}


def write(path, *names):
    torch.manual_seed(0)
    inputs = {"ids": torch.tensor([[1, 4, 0], [6, 6, 2]]), "kets": kets(2, 3, 6), "weights": torch.rand(2, 3)}
    tensors = {f"inputs.{key}": x for key, x in inputs.items()}
    for name, (make, _) in [(name, LAYERS[name]) for name in names or LAYERS]:
        layer = make()
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.3)
        tensors |= {f"layers.{name}.{key}": x.clone() for key, x in layer.state_dict().items()}
        exact = output_of(name, layer.double(), widened(inputs))
        tensors[f"outputs.{name}"] = exact.to(torch.complex64 if exact.is_complex() else torch.float32).contiguous()
    save_file(tensors, path, {"qlayers": ql.__version__})


if __name__ == "__main__":
    write(*sys.argv[1:])
