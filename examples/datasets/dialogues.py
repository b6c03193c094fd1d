"""The form in which the readers of conversations return their rows."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from examples.common.cli import composed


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


def respelling(known: Iterable[str]) -> Callable[[str], str]:
    """A function that maps a speaker's name to its spelling in `known`, ignoring letter case and Unicode form.

    An exact match in case wins, since an old model may know both "Bob" and "bob". Otherwise the first known name that
    matches is used. An unknown name is returned unchanged.
    """
    same_case: dict[str, str] = {}
    any_case: dict[str, str] = {}
    for name in known:
        same_case[composed(name)] = name
        any_case.setdefault(name_key(name), name)
    return lambda name: same_case.get(composed(name)) or any_case.get(name_key(name), name)


def usual_spellings(names: Iterable[str]) -> list[str]:
    """The most frequent spelling of each speaker's name. A cased encoder would take other spellings for other names."""
    spellings: dict[str, str] = {}
    for name, _ in sorted(Counter(names).items(), key=lambda counted: (-counted[1], counted[0])):
        spellings.setdefault(name_key(name), name)
    return list(spellings.values())


def name_key(name: str) -> str:
    return composed(composed(name).casefold())


# Row numbers for training and for testing.
Fold = tuple[list[int], list[int]]
