"""Two classifiers of all styles. From a text's encoder states and a style's number, each gives ln p(label | text)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
from examples.common.features import mixed_precision


class SharedDecoder(nn.Module):
    """A copy of T5's decoder, which reads the style's name and answers with one of the style's two label words.

    The name goes to the decoder, so that a text's encoder states serve every style. A name or a word of several
    pieces starts at their mean embedding.
    """

    def __init__(self, t5: Any, tokenizer: Any, styles: dict[str, tuple[str, str]]) -> None:
        super().__init__()

        def embed(table: nn.Module, word: str) -> Tensor:
            return table.get_parameter("weight")[tokenizer(word, add_special_tokens=False)["input_ids"]].mean(0)

        inputs, outputs = t5.get_input_embeddings(), t5.get_output_embeddings()
        start = inputs.weight[t5.config.decoder_start_token_id]
        prompts = [torch.stack([start, embed(inputs, style)]) for style in styles]
        answers = [torch.stack([embed(outputs, word) for word in words]) for words in styles.values()]
        self.prompts = nn.Parameter(torch.stack(prompts).detach())
        self.answers = nn.Parameter(torch.stack(answers).detach() * t5.config.d_model**-0.5)  # T5's own scale
        self.decoder = copy.deepcopy(t5.get_decoder())
        self.decoder.set_input_embeddings(None)  # the embedding table is never read
        for name, weight in self.decoder.named_parameters():
            # The key and value projections are frozen. They run on every token of the text, so their gradients would be
            # most of the work.
            weight.requires_grad_(not name.endswith(("EncDecAttention.k.weight", "EncDecAttention.v.weight")))

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Gives the styles' own vectors higher rates. T5's embeddings are so large that they would barely move."""
        shared = [weight for weight in self.decoder.parameters() if weight.requires_grad]
        return [{"params": shared}, {"params": [self.prompts], "lr": 0.3}, {"params": [self.answers], "lr": 5e-3}]

    def forward(self, states: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        with mixed_precision(states.device):
            decoded = self.decoder(
                inputs_embeds=self.prompts[style],
                encoder_hidden_states=states,
                encoder_attention_mask=mask,
                use_cache=False,
            ).last_hidden_state
        return (self.answers[style] * decoded[:, -1:].float()).sum(-1).log_softmax(-1)


class SharedState(nn.Module):
    """One density matrix ρ for a text, whatever the style, and a POVM {E_s0, E_s1} for each: p = tr(ρ E_sy)."""

    def __init__(self, encoder_dim: int, styles: int, dim: int = 32) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(encoder_dim), nn.Linear(encoder_dim, 2 * dim))
        self.mixture = ql.Mixture()
        self.measurements = nn.ModuleList(ql.POVM(dim, num_effects=2) for _ in range(styles))

    def forward(self, states: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        kets = torch.complex(*self.project(states).chunk(2, -1))
        rho = ql.DensityMatrix.from_dense(self.mixture(kets, "norm", mask).to_dense())  # formed once for all styles
        p = torch.stack([measure(rho) for measure in self.measurements], 1)
        return p[torch.arange(len(p)), style].clamp_min(1e-9).log()
