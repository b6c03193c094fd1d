"""Features from frozen pretrained encoders, cached on disk under a hash of everything that they depend on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from examples.common.cli import InputError, refusing
from examples.common.files import cache_folder, replacing

TOKENS_PER_BATCH = 2048
BERTS = ("bert", "roberta", "xlm-roberta")  # the model types whose layers can be run separately


def fingerprint(*parts: Any) -> str:
    """A hash of the content of tensors, modules (their weights) and anything that JSON can hold."""

    def describe(part: object) -> object:
        if isinstance(part, nn.Module):
            return [type(part).__name__, part.state_dict()]
        if isinstance(part, Tensor):
            content = part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return [str(part.dtype), list(part.shape), hashlib.sha256(content.data).hexdigest()]
        raise TypeError(f"cannot fingerprint a {type(part).__name__}")

    return hashlib.sha256(json.dumps(parts, default=describe).encode()).hexdigest()


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def checksum(tensors: dict[str, Tensor], *settings: Any) -> str:
    """A checksum to store in the metadata, since safetensors does not detect a corrupted byte."""
    return fingerprint(sorted(tensors.items()), *settings)


def cached(key: Sequence[Any], compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The result of `compute()`, cached on disk. `key` must list everything that the result depends on."""
    path = cache_folder() / "features" / f"{fingerprint(*key)}.safetensors"
    with suppress(FileNotFoundError, SafetensorError):
        tensors, metadata = read_tensors(path)
        if metadata.get("checksum") == checksum(tensors):
            return tensors
    tensors = compute()
    with replacing(path) as scratch:
        save_file(tensors, scratch, {"checksum": checksum(tensors)})
    return tensors


@dataclass(frozen=True)
class TokenFeatures:
    """The tokens of many texts, concatenated with no padding. Text i has the rows `offsets[i]` to `offsets[i + 1]`."""

    vectors: Tensor  # [T, D], float16
    ids: Tensor  # [T]
    offsets: Tensor  # [N + 1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def pad(self, texts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Vectors [..., L, D], ids [..., L] and mask [..., L] of the texts [...]. Masked entries are arbitrary."""
        start, stop = self.offsets[texts], self.offsets[texts + 1]
        tokens = start[..., None] + torch.arange(int((stop - start).max()))
        mask = tokens < stop[..., None]
        return nn.functional.embedding(tokens * mask, self.vectors).float(), self.ids[tokens * mask] * mask, mask

    def mean(self) -> Tensor:
        """Each text's mean vector, [N, D]."""
        return torch.stack(
            [text.mean(0, dtype=torch.float32) for text in self.vectors.split(self.offsets.diff().tolist())]
        )


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it: several times faster, and BERT's vectors keep a mean cosine of 0.9999."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def load_pretrained(name: str, kind: str = "AutoModel") -> tuple[Any, Any]:
    """The tokenizer and model of a hub name or a folder. `kind` names the class of transformers that loads it."""
    import transformers  # imported late, so that `--help` and errors in the input do not wait for it

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides the list of unused pretraining heads; missing parts raise
    try:
        with refusing(f"cannot load the encoder {name!r}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model, loading = getattr(transformers, kind).from_pretrained(name, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"the encoder {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    for key in loading["missing_keys"]:  # an unused pooler, whose random weights would change the encoder's hash
        nn.init.zeros_(model.get_parameter(key))
    return tokenizer, model


def mixed_precision(device: torch.device) -> torch.autocast:
    """Runs a float32 model's matrix products in `fast_dtype`."""
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


class TextEncoder:
    """A frozen transformers model that turns texts into `TokenFeatures`.

    Args:
        name: A model on the Hugging Face hub, or a folder.
        device: Where it runs; the features are on the CPU.
        layer: Whose hidden states to take: 0 is the embeddings, -1 the last layer.
        max_length: Longer texts are cut to this many tokens.
        kind: The class of transformers that loads it; "T5EncoderModel" takes the encoder of a T5.
        tuned: At most this many layers, the last of them `layer`, are set aside as `top`; the features are their input.
    """

    def __init__(
        self,
        name: str,
        device: torch.device,
        layer: int = -1,
        max_length: int = 64,
        kind: str = "AutoModel",
        tuned: int = 0,
    ) -> None:
        self.tokenizer, model = load_pretrained(name, kind)
        depth = model.config.num_hidden_layers
        if not -depth - 1 <= layer <= depth:
            raise InputError(f"{name} has {depth} layers, so it has no layer {layer}")
        settings = {key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"}
        settings.pop("transformers_version", None)
        # This hash identifies the encoder, wherever its files are and whichever device runs it.
        self.identity = fingerprint(model, sorted(self.tokenizer.get_vocab().items()))
        self.lacks_pooler = getattr(model, "pooler", None) is not None and not any(
            map(torch.any, model.pooler.parameters())
        )
        self.settings = json.dumps(settings, sort_keys=True, default=str)
        self.top, self.is_cut = nn.ModuleList(), settings["model_type"] in BERTS and not settings.get("is_decoder")
        if self.is_cut:  # the layers above the one that is read need not run
            stop = layer % (depth + 1)
            layer = max(0, stop - tuned)
            self.top, model.encoder.layer = model.encoder.layer[layer:stop].float(), model.encoder.layer[:layer]
        if tuned and (not self.top or settings.get("position_embedding_type", "absolute") != "absolute"):
            raise InputError(f"{name} has no layers to tune here: that needs layer 1 or above of {', '.join(BERTS)}")
        self.model = model.to(device, fast_dtype(device)).eval()
        self.layer, self.max_length, self.dim = layer, max_length, model.config.hidden_size

    def __call__(self, texts: Sequence[str]) -> TokenFeatures:
        return self.features(self.tokenize(texts, self.max_length))

    def together(self, groups: Sequence[Sequence[str]], most: int) -> TokenFeatures:
        """The features of all texts, where each group of at most `most` texts is encoded as one sequence."""
        length = min(self.max_length, (self.model.config.max_position_embeddings - 2) // most)  # RoBERTa has two fewer
        if length < 3:
            raise InputError(f"the encoder cannot read {most} turns at once")
        parts = [self.tokenize(group, length) for group in groups]
        parts = [[first, *(ids[1:] for ids in rest)] for first, *rest in parts]  # one start token for the group
        joined = self.features([[token for ids in group for token in ids] for group in parts])
        return replace(joined, offsets=torch.tensor([0, *(len(ids) for group in parts for ids in group)]).cumsum(0))

    def tokenize(self, texts: Sequence[str], length: int) -> list[list[int]]:
        return self.tokenizer(list(texts), truncation=True, max_length=length)["input_ids"]

    def features(self, ids: list[list[int]]) -> TokenFeatures:
        key = ["tokens", self.identity, self.settings, str(self.model.dtype), self.layer, ids]
        return TokenFeatures(**cached(key, lambda: self.encode(ids)))

    @torch.no_grad()
    def encode(self, ids: list[list[int]]) -> dict[str, Tensor]:
        """Encodes texts in batches of equal length, so that no time is spent on padding."""
        offsets = torch.tensor([0, *map(len, ids)]).cumsum(0)
        vectors = torch.empty(int(offsets[-1]), self.dim, dtype=torch.float16)
        by_length = sorted((text for text in range(len(ids)) if ids[text]), key=lambda text: len(ids[text]))
        with tqdm(total=len(vectors), desc="encoding", unit=" tokens", leave=False, disable=None) as bar:
            for length, group in groupby(by_length, key=lambda text: len(ids[text])):
                for texts in torch.tensor(list(group)).split(max(1, TOKENS_PER_BATCH // length)):
                    batch = torch.tensor([ids[text] for text in texts], device=self.model.device)
                    out = self.model(batch, attention_mask=torch.ones_like(batch), output_hidden_states=not self.is_cut)
                    states = out.last_hidden_state if self.is_cut else out.hidden_states[self.layer]
                    vectors[offsets[texts, None] + torch.arange(length)] = states.cpu().half()
                    bar.update(batch.numel())
        return {"vectors": vectors, "ids": torch.tensor([token for text in ids for token in text]), "offsets": offsets}
