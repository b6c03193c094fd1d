"""QMN: a CNN reads each utterance's density matrix, speakers influence each other, and modalities interfere.

A reconstruction of Zhang et al., "A Quantum-like Multimodal Network Framework for Modeling Interaction Dynamics in
Multiparty Conversational Sentiment Analysis", Information Fusion 62, 2020, from its text-only predecessor QIN (IJCAI
2019). On meld it runs the CNN, the influence model and the LSTM; on mvsa_single, two CNNs and their interference.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qlayers.functional as F
from examples.common.cli import launch
from examples.common.conversations import MELD_CLASSES, SPEAKERS, encode_conversations, spread
from examples.common.folds import Heads, Tasks, score_majority, summed_cross_entropy, train_and_score
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.posts import POST_CLASSES, MeanTokens, Tokens, encode_posts, token_sizes
from examples.common.report import publish
from examples.common.training import Schedule, Trainer

SCHEDULES = {
    "meld": Schedule(epochs=6, batch_size=16, learning_rate=3e-3, anneal=True),
    "mvsa_single": Schedule(epochs=8, batch_size=32, learning_rate=2e-3, anneal=True),
}
DIM, WIDTH = 24, 64
STATES = MELD_CLASSES["sentiment"]  # negative, neutral, positive


class DensityCNN(nn.Module):
    """Tokens `[N, L, F]` → ρ, the mean of their real projectors ww† → eight 5×5 and sixteen 3×3 filters → `[N, W]`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.project = nn.Linear(size, DIM)
        self.cnn = nn.Sequential(
            *(nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(
                nn.Linear(16 * (((DIM - 4) // 2 - 2) // 2) ** 2, WIDTH),
                nn.BatchNorm1d(WIDTH),
                nn.ReLU(),
                nn.Dropout(0.3),
            ),
        )

    def forward(self, tokens: Tokens) -> Tensor:
        rho = F.mix(self.project(tokens.vectors), mask=tokens.mask).to_dense().real
        return self.cnn(DIM * rho.view(-1, 1, DIM, DIM))


def latest(states: Tensor, among: Tensor) -> Tensor:
    """For each turn t, the state `[B, T, S]` of the last earlier turn s with `among[b, t, s]`, or else uniform."""
    last = (among.tril(-1) * torch.arange(1, among.shape[-1] + 1, device=among.device)).amax(-1)
    return nn.functional.pad(states, (0, 0, 1, 0), value=1 / STATES).take_along_dim(last.unsqueeze(-1), 1)


def is_weak(states: Tensor) -> Tensor:
    """Whether the mean deviation of the sentiment scores so far reaches Σ_x x·g(x), for a Gaussian g at their mean."""
    scores = states[..., 2] - states[..., 0]
    so_far = scores.new_ones(scores.shape[1], scores.shape[1]).tril()
    so_far = so_far / so_far.sum(1, True)
    mean = scores @ so_far.T
    deviation = ((scores[:, None] - mean[..., None]).abs() * so_far).sum(-1)
    above, below = ((-((x - mean) ** 2) / 2).exp() / math.sqrt(2 * math.pi) for x in (1, -1))
    return deviation >= above - below


class Influence(nn.Module):
    """P(q_t) = Σ_c R[e, c] T^c[q^c, q_t], where c is the speaker e or the others, and q^c is their latest state."""

    def __init__(self) -> None:
        super().__init__()
        self.strong, self.weak = (nn.Parameter(torch.tensor([own, 0.0]).repeat(SPEAKERS, 1)) for own in (0.0, 1.0))
        self.transitions = nn.Parameter(torch.eye(STATES).repeat(2, 1, 1))

    def forward(self, states: Tensor, speakers: Tensor, voices: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of R `[B, T, 2]` and P `[B, T, S]`, for states `[B, T, S]`."""
        influence = torch.where(is_weak(states).unsqueeze(-1), self.weak[speakers], self.strong[speakers]).softmax(-1)
        same = voices[:, :, None] == voices[:, None]
        earlier = torch.stack([latest(states, same), latest(states, ~same)], 2)
        return influence, torch.einsum("btc,btcq,cqr->btr", influence, earlier, self.transitions.softmax(-1))


class QMN(nn.Module):
    """Labels the turns `[B, T]` under `mask`, from their concatenated `Tokens` `[N, L, F]`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder = DensityCNN(size)
        self.state = nn.Linear(WIDTH, STATES)
        self.influence = Influence()
        self.from_input, self.from_hidden = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.from_influence = nn.Linear(2 * WIDTH, WIDTH)
        self.heads = Heads(WIDTH, MELD_CLASSES)

    def forward(self, tokens: Tokens, speakers: Tensor, voices: Tensor, mask: Tensor) -> Tasks:
        x = spread(self.encoder(tokens), mask)
        own_state = self.state(x)
        influence, expected_state = self.influence(own_state.softmax(-1).detach(), speakers, voices)
        openings = self.from_influence((influence.unsqueeze(-1) * x.unsqueeze(-2)).flatten(-2)).sigmoid()
        hidden = cell = torch.zeros_like(x[:, 0])
        outputs = []
        for gates, opening in zip(self.from_input(x).unbind(1), openings.unbind(1), strict=True):
            enter, forget, news, output = (gates + self.from_hidden(hidden)).chunk(4, -1)
            cell = forget.sigmoid() * cell + enter.sigmoid() * news.tanh()
            hidden = (output.sigmoid() + opening) * cell.tanh()  # an LSTM with the influence added to its output gate
            outputs.append(hidden)
        helpers = {"own state": own_state[mask], "expected state": expected_state[mask].log()}
        return self.heads(torch.stack(outputs, 1)[mask]) | helpers


class InterferingCNNs(nn.Module):
    """P ∝ α² P_t + β² P_v + 2αβ √(P_t P_v) cos θ, for one classifier of the text and one of the image."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        classes = POST_CLASSES["sentiment"]
        self.text, self.image = (nn.Sequential(DensityCNN(size), nn.Linear(WIDTH, classes)) for size in sizes)
        self.theta = nn.Parameter(torch.ones(classes))
        self.alpha, self.beta = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def forward(self, text: Tokens, image: Tokens) -> Tasks:
        paths = {"text": self.text(text), "image": self.image(image)}
        fused = F.interfere(paths["text"].softmax(-1), paths["image"].softmax(-1), self.theta, self.alpha, self.beta)
        return {"sentiment": fused.clamp_min(1e-12).log()} | paths


class PlainLSTM(nn.Module):
    """The baseline on meld: each utterance's mean token, a dense layer and an LSTM."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(size, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.3))
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.heads = Heads(WIDTH, MELD_CLASSES)

    def forward(self, tokens: Tokens, speakers: Tensor, voices: Tensor, mask: Tensor) -> Tasks:
        return self.heads(self.lstm(spread(self.encoder(tokens.mean()), mask))[0][mask])


def loss(logits: Tasks, labels: Tasks) -> Tensor:
    """Cross entropy. Each output that has no labels of its own is trained on the sentiment."""
    return summed_cross_entropy(logits, {name: labels.get(name, labels["sentiment"]) for name in logits})


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = dataset_parser("qmn", __doc__, list(SCHEDULES)).parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    schedule = chosen_schedule(args, SCHEDULES[args.dataset])
    if args.dataset == "meld":
        meld = encode_conversations(args, trainer.device)
        size = meld.tokens.vectors.shape[1]
        folds = [
            meld.fold(
                lambda turns, mask: [
                    Tokens(*meld.tokens.pad(turns[mask])),
                    meld.speakers[turns],
                    meld.voices[turns],
                    mask,
                ]
            )
        ]
        quantum = train_and_score(trainer, lambda: QMN(size), folds, schedule, loss)
        baseline = "LSTM", train_and_score(trainer, lambda: PlainLSTM(size), folds, schedule)
    else:
        folds = encode_posts(args, trainer.device)
        sizes = token_sizes(folds[0])
        quantum = train_and_score(trainer, lambda: InterferingCNNs(sizes), folds, schedule, loss)
        baseline = (
            "mean tokens",
            train_and_score(trainer, lambda: MeanTokens(sizes, DIM, WIDTH, POST_CLASSES), folds, schedule),
        )
    return publish(args, trainer, model=("QMN", quantum), baseline=baseline, majority=score_majority(folds))


if __name__ == "__main__":
    launch(main)
