"""Generation in a style: p(x | style) ∝ p(style | x) p(x), applied one token at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

CANDIDATES = 16

Judge = Callable[[list[str]], Tensor]  # texts -> ln p(style | text)


class StyleGuide(LogitsProcessor):
    """Scores the likeliest next tokens w by ln p(w | x) + strength · ln p(style | x w), and excludes the rest."""

    def __init__(self, tokenizer: Any, judge: Judge, strength: float) -> None:
        self.tokenizer, self.judge, self.strength = tokenizer, judge, strength

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        log_p, tokens = scores.log_softmax(-1).topk(CANDIDATES)
        if self.strength:
            continued = torch.cat([input_ids.repeat_interleave(CANDIDATES, 0), tokens.view(-1, 1)], 1)
            texts = self.tokenizer.batch_decode(continued, skip_special_tokens=True)
            log_p = log_p + self.strength * self.judge(texts).to(log_p).view_as(log_p)
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, log_p)


def generate(model: Any, tokenizer: Any, prompt: str, guide: StyleGuide, tokens: int) -> str:
    """The prompt and a sampled continuation."""
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    ids = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=True, logits_processor=[guide], pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(ids[0], skip_special_tokens=True)
