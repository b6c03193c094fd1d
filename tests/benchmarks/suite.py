"""Every job, the ways in which a job is timed, and the order of the trials."""

from dataclasses import dataclass, replace

from tests.benchmarks import blocks
from tests.benchmarks.calls import CALLS
from tests.benchmarks.nets import NETS

# At these sizes the kernels take no time, so a ratio is that of the work on the host.
_TINY_SIZES = {
    "text-small": (2, 5, 8, 6, 30),
    "windows": (2, 5, 8, 6, 30),
    "padded": (2, 5, 8, 6),
    "entangled": (2, 5, 3, 6),
    "ragged": (2, 8, 6),
    "shared-kets": (2, 5, 8, 6),
    "evolve": (2, 5, 8, 3),
    "channel-small": (3, 4, 2),
    "povm": (2, 3, 4, 3),
    "unitary": (2, 4),
    "retrieval": (2, 3, 8, 4),
    "entropy-small": (2, 3, 8),
    "fidelity": (2, 3, 8),
    "reduced": (2, 3, 2),
    "recurrent-short": (2, 4, 4),
    "markov": (2, 4, 4, 2, 3),
    "matching": (2, 4, 8),
    "word-matrices": (2, 3, 8),
    "conditional": (2, 4, 3),
    "attention": (2, 5, 8),
    "serve-one": (1, 5, 8, 6, 30522),
}


def _tiny_jobs():
    for name, sizes in _TINY_SIZES.items():
        maker = blocks.JOBS[name]
        tiny = replace(maker, group="tiny", full=dict(zip(maker.full, sizes, strict=True)))
        yield f"{maker.kind.__name__.replace('_', '-')}-tiny", tiny


JOBS = blocks.JOBS | NETS | dict(_tiny_jobs()) | CALLS


@dataclass(frozen=True)
class Way:
    """How both sides of a job are run."""

    batches: int = 1  # times the job's own batch
    captures: bool = False  # in CUDA graphs
    trains: bool = True
    backend: str | None = None  # if one is forced, the rivals are eager only


WAYS = {
    "eager": Way(),
    "graphs": Way(captures=True),
    "batch16": Way(batches=16),
    "inference": Way(trains=False),
    "reference": Way(backend="reference"),
}
TRAINING = ("batches", "toolbox", "blocks")
_MAIN = (*TRAINING, "serving", "circuits", "nets")
# The most telling come first, because a deadline cuts from the end.
_ORDER = [
    ("eager", _MAIN),
    ("graphs", _MAIN),
    ("batch16", _MAIN),
    ("eager", ("tiny",)),
    ("inference", ("nets",)),
    ("reference", TRAINING),
    ("eager", ("calls",)),
    ("graphs", ("calls",)),
]


def trials(for_gpu):
    """Each (way, job), in order."""
    for way, groups in _ORDER:
        if for_gpu or way not in ("graphs", "batch16"):
            yield from ((way, name) for group in groups for name, maker in JOBS.items() if maker.group == group)
