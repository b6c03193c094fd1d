"""From dialogues to labels: encoding them, training QPIN and its baseline, saving and loading."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from sklearn.svm import SVC
from torch import Tensor, nn

import qlayers as ql
from examples.common.cli import InputError, refusing
from examples.common.features import TextEncoder, checksum, read_tensors
from examples.common.files import replacing
from examples.common.training import Batch, Schedule, Split, Trainer
from examples.datasets.dialogues import Dialogue, respelling
from examples.qpin.model import QPIN, Design
from examples.qpin.tuning import LinearHead, Tuned, utterance_and_context
from qlayers.functional import unit

FORMAT, FROZEN_VERSION, TUNED_VERSION = "qlayers-qpin", "1", "2"
MIN_WORD_COUNT = 5  # rarer words get no phase of their own
MAX_SVM_ROWS = 10_000  # an SVM's training time grows with the square of the rows
RATES = {"measurement": 3e-4, "word_phase": 1e-2, "turn_score": 1e-2, "speaker_score": 0.1}  # the rest: 1e-3
TUNING_RATE, TUNING_RATE_SUM = 1e-4, 4e-4  # upper limits on each tuned layer's rate, and on their sum


class Corpus:
    """Dialogues with their encoder features. Axis U holds the utterance, then its context from the newest turn.

    `known` are the speakers of the training rows. Each is encoded in that spelling, however the dialogues write it.
    An encoder with `top` layers to tune reads each dialogue as one sequence, and any other reads each turn alone.
    """

    def __init__(
        self, dialogues: Sequence[Dialogue], encoder: TextEncoder, design: Design, known: Sequence[str] = ()
    ) -> None:
        turns = [dialogue.turns(design.context_turns) for dialogue in dialogues]
        texts, names = zip(*(turn for dialogue in turns for turn in dialogue), strict=True)
        speakers = [*map(respelling(known), names)]
        self.labels = [dialogue.label for dialogue in dialogues]
        self.top, numbers = encoder.top, torch.arange(len(texts))
        if self.top:  # the whole list backwards, as the encoder reads from the oldest turn
            backwards = [[text for text, _ in reversed(dialogue)] for dialogue in reversed(turns)]
            self.tokens, numbers = encoder.together(backwards, 1 + design.context_turns), numbers.flip(0)
        else:
            self.tokens = encoder(texts)
        self.means = self.tokens.mean()
        self.present = torch.arange(1 + design.context_turns) < torch.tensor([*map(len, turns)])[:, None]
        self.texts = self.spread(numbers)
        # Speaker 0 is the unknown one.
        self.speaker_names = ["", *sorted(set(speakers) - {""})] if design.speakers != "none" else [""]
        number = {name: index for index, name in enumerate(self.speaker_names)}
        self.speakers = self.spread(torch.tensor([number.get(name, 0) for name in speakers]))
        self.name_means = encoder(self.speaker_names).mean()

    def spread(self, per_turn: Tensor) -> Tensor:
        return torch.zeros_like(self.present, dtype=torch.long).masked_scatter(self.present, per_turn)


class Classifier(nn.Module):
    """QPIN together with what it takes from its training rows: labels, speakers, words and the features' scale.

    With `top`, a copy of those encoder layers is fine-tuned under the head. `linear` selects the baseline's head.
    """

    center: Tensor
    scale: Tensor
    name_center: Tensor

    def __init__(
        self,
        design: Design,
        dim: int,
        labels: list[str],
        speakers: list[str],
        words: list[int],
        top: nn.ModuleList,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.design, self.labels, self.speakers, self.words = design, labels, speakers, words
        head = LinearHead(dim, len(labels)) if linear else QPIN(design, dim, len(words), len(speakers), len(labels))
        self.net = Tuned(top, dim, head) if top else head
        for name in ("center", "scale", "name_center"):
            self.register_buffer(name, torch.zeros(dim))

    @classmethod
    def fit(
        cls,
        trainer: Trainer,
        corpus: Corpus,
        rows: list[int],
        design: Design,
        schedule: Schedule,
        title: str,
        linear: bool = False,
    ) -> "Classifier":
        texts, speakers = (table[rows][corpus.present[rows]] for table in (corpus.texts, corpus.speakers))
        speakers = speakers[speakers > 0]
        in_training = torch.isin(torch.arange(len(corpus.tokens)), texts)
        counts = corpus.tokens.ids[in_training.repeat_interleave(corpus.tokens.offsets.diff())].bincount()
        self = cls(
            design,
            corpus.means.shape[1],
            labels=sorted({corpus.labels[row] for row in rows}),
            speakers=[corpus.speaker_names[speaker] for speaker in speakers.unique()],
            words=(counts >= MIN_WORD_COUNT).nonzero()[:, 0].tolist(),
            top=corpus.top,
            linear=linear,
        )
        # An encoder's vectors share a large common part, which is removed, or all kets would be nearly parallel.
        self.center, self.scale = corpus.means[texts].mean(0), corpus.means[texts].std(0).clamp(min=1e-3)
        self.name_center = corpus.name_means[speakers].sum(0) / max(len(speakers), 1)
        rates = RATES | {"layers": min(TUNING_RATE, TUNING_RATE_SUM / max(1, len(corpus.top)))}
        groups = [
            {"params": [parameter], "lr": rates.get(name.removeprefix("head.").split(".")[0], schedule.learning_rate)}
            for name, parameter in self.net.named_parameters()
        ]
        trainer.fit(self.net, self.split(corpus, rows), schedule, parameters=groups, title=title)
        return self

    def name_kets(self, corpus: Corpus) -> Tensor:
        kets = unit((corpus.name_means - self.name_center) / self.scale)
        kets[0] = 0
        return kets

    def split(self, corpus: Corpus, rows: list[int]) -> Split:
        word_rows = torch.zeros(1 + max([int(corpus.tokens.ids.max()), *self.words]), dtype=torch.long)
        word_rows[self.words] = torch.arange(1, 1 + len(self.words))
        known = {name: row for row, name in enumerate(self.speakers, 1)}
        speaker_rows = torch.tensor([known.get(name, 0) for name in corpus.speaker_names])
        names = self.name_kets(corpus)
        classes = {label: index for index, label in enumerate(self.labels)}
        targets = torch.tensor([classes.get(label, -1) for label in corpus.labels])

        def load(batch: Tensor) -> Batch:
            present, speakers = corpus.present[batch], corpus.speakers[batch]
            vectors, ids, mask = corpus.tokens.pad(corpus.texts[batch][present])
            if not corpus.top:  # tuned layers need their inputs unscaled
                vectors = vectors.sub_(self.center).div_(self.scale)
            return [vectors, word_rows[ids] * mask, mask, present, speaker_rows[speakers], names[speakers]], targets[
                batch
            ]

        return Split(torch.tensor(rows), load)

    def probabilities(self, trainer: Trainer, corpus: Corpus, rows: list[int]) -> Tensor:
        """The probability of each label for each row, `[rows, labels]`."""
        return trainer.predict(ql.freeze(self.net), self.split(corpus, rows)).softmax(1)

    def answers(self, trainer: Trainer, corpus: Corpus, rows: list[int]) -> list[str]:
        return [self.labels[best] for best in self.probabilities(trainer, corpus, rows).argmax(1)]

    def svm_labels(self, corpus: Corpus, train: list[int], test: list[int]) -> list[str]:
        """The baseline: an RBF SVM on the same scaled vectors of the utterance, its mean context and its speaker."""
        turns = unit((corpus.means - self.center) / self.scale)[corpus.texts]
        name = [] if self.design.speakers == "none" else [self.name_kets(corpus)[corpus.speakers[:, 0]]]
        features = torch.cat([*utterance_and_context(turns, corpus.present), *name], 1).numpy()
        if len(train) > MAX_SVM_ROWS:
            train = [train[position] for position in torch.randperm(len(train))[:MAX_SVM_ROWS]]
        return SVC().fit(features[train], [corpus.labels[row] for row in train]).predict(features[test]).tolist()

    def save(self, path: Path, name: str, layer: int, encoder: TextEncoder) -> None:
        """One safetensors file, with any tuned layers. The other arguments say how to get the same features again."""
        sizes = {"dim": len(self.center), "labels": self.labels, "speakers": self.speakers, "words": self.words}
        tuned = {"tuned": len(encoder.top)} if encoder.top else {}
        source = {"name": name, "layer": layer, "identity": encoder.identity} | tuned
        described = {"design": asdict(self.design), "sizes": sizes, "encoder": source}
        version = TUNED_VERSION if tuned else FROZEN_VERSION
        metadata = {"format": FORMAT, "format_version": version, "model": json.dumps(described)}
        metadata["checksum"] = checksum(self.state_dict(), described["design"], sizes, layer, *tuned.values())
        with replacing(path) as scratch:
            save_file(self.state_dict(), scratch, metadata)

    @classmethod
    def load(cls, path: Path, device: torch.device, encoder_name: str | None) -> tuple["Classifier", TextEncoder]:
        """The classifier and its encoder, which is looked for under its saved name unless another is given."""
        with refusing(problem := f"cannot load the model {path}"):
            weights, metadata = read_tensors(path)
            if metadata.get("format") != FORMAT:
                raise ValueError("it was not written by --save")
            if (version := metadata["format_version"]) not in (FROZEN_VERSION, TUNED_VERSION):
                raise ValueError(f"it has format {version}, and this release reads up to {TUNED_VERSION}")
            described = json.loads(metadata["model"])
            design, sizes = described["design"], described["sizes"]
            name, layer, identity = (described["encoder"][key] for key in ("name", "layer", "identity"))
            tuned = {"tuned": described["encoder"]["tuned"]} if version == TUNED_VERSION else {}
            # Release 0.1.0 stored no checksum.
            changed = metadata.get("checksum") not in (None, checksum(weights, design, sizes, layer, *tuned.values()))
            if changed or not all(weight.isfinite().all() for weight in weights.values()):
                raise ValueError("the file is damaged")
        encoder = TextEncoder(encoder_name or name, device, layer, **tuned)
        # In release 0.1.0 the hash included the random weights of a missing pooler, so it cannot be compared.
        if encoder.identity != identity and not (encoder.lacks_pooler and "checksum" not in metadata):
            raise InputError(f"{path} was trained with other encoder weights: pass --encoder {name}")
        with refusing(problem):
            self = cls(Design(**design), **sizes, top=encoder.top)
            self.load_state_dict(weights)
        return self, encoder
