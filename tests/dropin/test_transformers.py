"""Layers inside a transformers model, whose loader builds on the meta device and initialises what it knows."""

import copy

import pytest
import torch
from torch import nn

import qlayers as ql
from tests.dropin.cases import LEARNED, D, V, assert_close, assert_equal, ids, make_layer
from tests.examples.conftest import tiny_encoder  # noqa: F401

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def poisoned():
    """torch.empty then gives NaN, so that memory which nobody filled shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class WithEveryLayer(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.head = nn.ModuleDict({name: make_layer(name) for name in LEARNED})
        self.post_init()


def fresh_head(seed):
    layers = nn.ModuleDict({name: make_layer(name) for name in LEARNED})
    torch.manual_seed(seed)
    for layer in layers.values():
        layer.reset_parameters()
    return layers


@pytest.fixture
def encoder(request):
    return request.getfixturevalue("tiny_encoder")


def test_a_head_that_the_checkpoint_lacks_starts_as_a_new_one_does(encoder):
    torch.manual_seed(1)
    model = WithEveryLayer.from_pretrained(encoder)
    assert_equal(model.head.state_dict(), fresh_head(1).state_dict())


def test_a_saved_head_comes_back_and_a_missing_part_alone_is_started(encoder, tmp_path):
    model = WithEveryLayer.from_pretrained(encoder)
    for parameter in model.head.parameters():
        nn.init.uniform_(parameter, 1, 2)
    state = model.state_dict()
    model.save_pretrained(tmp_path / "whole")
    assert_equal(WithEveryLayer.from_pretrained(tmp_path / "whole").state_dict(), state)

    missing = "head.embedding.phase", "head.lindblad.jump_weight"
    model.save_pretrained(tmp_path / "part", state_dict={key: x for key, x in state.items() if key not in missing})
    loaded = WithEveryLayer.from_pretrained(tmp_path / "part").state_dict()
    phase, jumps = (loaded.pop(key) for key in missing)
    assert 0.05 < phase.std() < 0.2 and not phase[0].any()
    assert 0.8 < jumps.norm() / D**0.5 < 1.2
    assert_equal(loaded, {key: state[key] for key in loaded})


def test_a_model_that_is_built_on_meta_by_hand_is_started(encoder):
    with torch.device("meta"):
        model = WithEveryLayer(transformers.AutoConfig.from_pretrained(encoder))
    model.to_empty(device="cpu").init_weights()
    assert all(x.isfinite().all() for x in model.head.parameters())


def test_a_start_that_the_user_chose_is_kept(encoder):
    vectors = torch.randn(V, D)

    class Chosen(WithEveryLayer):
        def _init_weights(self, module):
            super()._init_weights(module)
            if isinstance(module, ql.Entanglement):
                nn.init.ones_(module.weight)
            if isinstance(module, ql.Unitary):
                module.offset.data.zero_()
            if isinstance(module, ql.ComplexEmbeddingBag):
                module.amplitude.data[1] = 2

    model = Chosen.from_pretrained(encoder)
    assert (model.head.entanglement.weight == 1).all() and not model.head.unitary.offset.any()
    assert (model.head.bag.amplitude[1] == 2).all() and 0.01 < model.head.bag.amplitude[2:].std() < 0.03
    model.words = copy.deepcopy(ql.ComplexEmbedding.from_pretrained(vectors))
    model.init_weights()
    assert_equal(model.words.amplitude, vectors)


def test_the_example_trains_with_trainer_and_is_saved(encoder, data_root, kernels, tmp_path):
    from examples import transformers_head as example

    folder = tmp_path / "saved"
    options = ["--data", data_root / "mustard", "--model", encoder, "--save", folder, "--quick", "--device", "cpu"]
    report = example.main([str(option) for option in options])
    assert report["backend"] == "native"
    assert kernels.taken()[1] == 2 * 9  # polar and the measurement, in each of three steps of three epochs
    model, loading = example.BertWithMeasurement.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    transformers.set_seed(0)
    start = example.BertWithMeasurement.from_pretrained(encoder)
    assert 0 < (model.measurement.weight - start.measurement.weight).abs().max() < 9 * 2e-4
    words, mask = ids(2, 7), torch.arange(7).expand(2, 7) < 4
    assert_close(model(words, mask).logits, model(words[:, :4], mask[:, :4]).logits)
    with pytest.raises(SystemExit):  # the folder is never written over
        example.main([str(option) for option in options])
