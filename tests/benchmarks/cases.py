"""The sizes at which each workload is timed, group by group."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.benchmarks import onednn, workloads
from tests.benchmarks.jobs import TINY
from tests.benchmarks.meters import DEVICE
from tests.benchmarks.names import BOTH, FORWARD, GRAPH, ONE_THREAD, OTHER_ALGEBRA, OURS


@dataclass(frozen=True, eq=False)
class Case:
    group: str
    name: str
    kind: Callable
    sizes: dict[str, int]
    passes: tuple[str, ...] = (BOTH,)
    variants: tuple[str, ...] = ()  # of qlayers itself
    admits: Callable[[str], bool] = lambda rival: True
    setting: str = "float32"  # or "high" or "autocast"
    axis: str | None = None  # the size that a sweep varies

    @functools.cached_property
    def workload(self):
        return self.kind(**self.sizes)

    @property
    def rivals(self):
        # In bfloat16 torch's own product already goes through oneDNN.
        with_onednn = DEVICE == "cpu" and onednn.AVAILABLE and self.setting != "autocast"
        return [name for name in self.workload.rivals if self.admits(name) and (with_onednn or "oneDNN" not in name)]

    def shrunk(self):
        return replace(self, sizes={axis: min(size, TINY[axis]) for axis, size in self.sizes.items()})


NINE = {
    name: Case("nine", name, kind, sizes, (BOTH, FORWARD))
    for name, kind, sizes in [
        ("superpose", workloads.superpose, dict(B=512, L=128, D=768)),
        ("qpin", workloads.qpin, dict(B=64, U=5, L=32, D=768, G=1400)),
        ("density-thin", workloads.density, dict(B=64, L=5, D=768)),
        ("density-wide", workloads.density, dict(B=64, L=128, D=768)),
        ("dense-large", workloads.dense, dict(B=64, D=768, G=1400)),
        ("dense-small", workloads.dense, dict(B=4096, D=50, G=200)),
        ("chain-large", workloads.chain, dict(B=64, L=128, D=768, G=1400)),
        ("chain-small", workloads.chain, dict(B=256, L=64, D=50, G=200)),
        ("pair", workloads.pair, dict(B=128, L=50, D=32, G=256)),
    ]
}
LARGE = ("superpose", "density-wide", "dense-large", "chain-large")
LAUNCH_BOUND = ("qpin", "dense-small", "chain-small", "pair")

# Each size in turn leaves a base shape. The chain's base lies near the point where the cost model changes its mind.
SWEEPS = [
    (
        workloads.chain,
        dict(B=64, L=32, D=128, G=256),
        dict(B=(2, 8, 640), L=(2, 8, 128, 1280), D=(8, 32, 512, 2048), G=(2, 32, 1400, 14000)),
    ),
    (workloads.dense, dict(B=16, D=128, G=64), dict(B=(2, 640), D=(8, 512, 2048), G=(2, 14000))),
    (workloads.density, dict(B=8, L=32, D=128), dict(B=(640,), L=(2, 1280), D=(8, 512, 2048))),
]


def _nine():
    for name, case in NINE.items():
        if DEVICE == "cuda" and name in LAUNCH_BOUND:
            case = replace(case, passes=(*case.passes, GRAPH))
        yield replace(case, variants=(ONE_THREAD,)) if DEVICE == "cpu" and name in LARGE else case


def _sweeps():
    for kind, base, axes in SWEEPS:
        variants = () if kind is workloads.density else (OTHER_ALGEBRA,)
        # The base comes first, since torch.compile tunes its dynamic kernels for the first shape that it sees.
        yield Case("sweep", f"{kind.__name__}-base", kind, base, variants=variants)
        for axis, values in axes.items():
            for value in values:
                name = f"{kind.__name__}-{axis}{value}"
                yield Case("sweep", name, kind, base | {axis: value}, variants=variants, axis=axis)


def _others():
    small = dict(B=2, L=4, D=8, G=4)
    for kind, axes in ((workloads.superpose, "BLD"), (workloads.density, "BLD"), (workloads.chain, "BLDG")):
        eager_expert = "naive" if kind is workloads.superpose else "expert"
        sizes = {axis: small[axis] for axis in axes}
        yield Case("overhead", kind.__name__, kind, sizes, (BOTH, FORWARD), admits=eager_expert.__eq__)
    yield Case("entropy", "entanglement-entropy", workloads.entropy, dict(B=100_000, D=10))
    for batch in (64, 512):
        for gradients in ("dense", "sparse"):
            kind = functools.partial(workloads.bag, sparse=gradients == "sparse")
            yield Case("bag", f"{gradients}-B{batch}", kind, dict(B=batch, L=128, D=768, V=30522))
    for setting in ("autocast", "high"):
        for name in ("chain-large", "density-wide", "pair"):
            case = replace(NINE[name], group="precision", name=f"{name}-{setting}", passes=(BOTH,), setting=setting)
            yield replace(case, admits=lambda rival: rival.endswith(("compiled", "oneDNN")))


def trials(tiny):
    """Every (case, contender, pass), in the order of their importance."""
    for case in (*_nine(), *_sweeps(), *_others()):
        case = case.shrunk() if tiny else case
        for contender in (OURS, *case.variants, *case.rivals):
            for pass_ in (BOTH,) if contender in case.variants else case.passes:
                yield case, contender, pass_
