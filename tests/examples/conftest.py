import gc
import shutil
import string

import pytest
import torch

from examples.common.training import Trainer

PIECES = 77  # of the tiny models


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test starts with no downloads and no features."""
    monkeypatch.setenv("QLAYERS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def quick_collections():
    """accelerate collects garbage after every fit, which would walk through all of torch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def trainer():
    return Trainer(torch.device("cpu"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """The folder of a small random BERT that reads letter by letter."""
    from transformers import BertConfig, BertModel, BertTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=PIECES, **sizes)).save_pretrained(folder)
    return str(folder)


def saved_beside_the_tokenizer(model, tiny_encoder, folder):
    shutil.copytree(tiny_encoder, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_gpt2(tiny_encoder, tmp_path_factory):
    """The folder of a small random GPT-2 with `tiny_encoder`'s tokenizer."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=PIECES, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return saved_beside_the_tokenizer(GPT2LMHeadModel(config), tiny_encoder, tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def tiny_t5(tiny_encoder, tmp_path_factory):
    """The same for T5."""
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = T5ForConditionalGeneration(T5Config(vocab_size=PIECES, decoder_start_token_id=0, **sizes))
    return saved_beside_the_tokenizer(model, tiny_encoder, tmp_path_factory.mktemp("t5"))
