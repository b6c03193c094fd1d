"""The form in which the readers of conversations return their rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialogue:
    """An utterance to classify, with the turns before it, oldest first. An empty name is an unknown speaker."""

    utterance: str
    label: str = ""
    context: tuple[str, ...] = ()
    speaker: str = ""
    context_speakers: tuple[str, ...] = ()

    def turns(self, context_turns: int) -> list[tuple[str, str]]:
        """Each turn's text and speaker: the utterance, then the latest `context_turns` turns, newest first."""
        earlier = zip(self.context, self.context_speakers or [""] * len(self.context), strict=True)
        return [(self.utterance, self.speaker), *reversed(list(earlier))][: 1 + context_turns]


# Row numbers for training and for testing.
Fold = tuple[list[int], list[int]]
