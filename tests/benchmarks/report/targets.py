"""Each target beside what was measured."""

from tests.benchmarks.names import BOTH, FORWARD, ONE_THREAD, OURS
from tests.benchmarks.report import cells
from tests.benchmarks.report.results import geometric_mean, quotient

_MEMORY_RESOLUTION = 2**20


def _row(aim, target, measured, met):
    verdict = "not measured" if met is None else "yes" if met else "**no**"
    return {"Aim": aim, "Target": target, "Measured": measured, "Met": verdict}


def _at_least(aim, target, value, remark="", cell=cells.times):
    return _row(aim, cell(target), cell(value) + remark, None if value is None else value >= target)


def _each(aim, target, ratios):
    ratios = {name: ratio for name, ratio in ratios.items() if ratio is not None}
    if len(ratios) < 2:
        return _at_least(aim, target, next(iter(ratios.values()), None))
    worst, reached = min(ratios, key=ratios.get), sum(ratio >= target for ratio in ratios.values())
    return _at_least(aim, target, ratios[worst], f" at worst ({worst}); {reached} of {len(ratios)} reach it")


def _ratios(contests, onednn=True):
    return {name: contest.ratio(onednn) for name, contest in contests.items()}


def _all_of(aim, verdicts):
    misses = [name for name, met in verdicts.items() if not met]
    measured = f"{len(verdicts) - len(misses)} of {len(verdicts)}" + (f"; not {', '.join(misses)}" if misses else "")
    return _row(aim, "all", measured if verdicts else cells.ABSENT, not misses if verdicts else None)


def _nine(run, onednn, suffix):
    ratios = _ratios(run.contests("nine"), onednn)
    whole = sum(ratio is not None for ratio in ratios.values()) == 9
    mean = geometric_mean(ratios.values()) if whole else None
    yield _at_least(f"Geometric mean of the nine{suffix}", 2.5 if run.on_gpu else 2, mean)
    yield _each(f"Each of the nine{suffix}", 1.2, ratios)


def _gpu(run):
    yield from _nine(run, True, "")
    ratios = _ratios(run.contests("nine"))
    wide = {name: ratios.get(name) for name in ("chain-large", "dense-large", "density-wide")}
    yield _each("chain-large, dense-large and density-wide", 3, wide)
    for name, pass_ in (("superpose", BOTH), ("superpose", FORWARD), ("density-thin", FORWARD)):
        share = run.share_of_bandwidth(name, pass_)
        yield _at_least(f"Share of copy bandwidth: {name}, {pass_}", 0.8, share, cell=cells.percent)
    largest = run.contests("largest").get("chain-large")
    yield _at_least("chain-large against naive, where naive fits", 50, largest and largest.over_ours("naive"))


def _cpu(run):
    yield from _nine(run, True, ", against all rivals")
    yield from _nine(run, False, ", against those without oneDNN")
    gains = {name: quotient(c.records.get(ONE_THREAD), c.ours) for name, c in run.contests("nine").items()}
    yield _each("All threads against one, large workloads", 1.7, gains)
    yield _at_least("Geometric mean of the sweeps", 1.7, geometric_mean(_ratios(run.contests("sweep")).values()))


def _everywhere(run):
    yield _each("Each point of the sweeps", 1, _ratios(run.contests("sweep")))
    lean = {
        name: contest.ours["scratch"] <= contest.leanest()["scratch"] + _MEMORY_RESOLUTION
        for name, contest in run.contests("nine").items()
        if contest.leanest()
    }
    yield _all_of("Scratch memory at most the leanest rival's, on the nine", lean)
    training = run.contests("training", "step").get("classifier")
    peak = training and training.ours["peak"]
    yield _row("Peak memory of the training step", "under 2 GiB", cells.memory(peak), peak and peak < 2**31)
    yield _each("`ComplexEmbeddingBag`", 2, _ratios(run.contests("bag")))
    yield _each("Entanglement entropy", 3, _ratios(run.contests("entropy")))
    yield _each('Under autocast or `"high"`', 1, _ratios(run.contests("precision")))
    yield _each("Tiny calls against the eager expert", 1, _ratios(run.contests("overhead")))
    ours = [r for r in run.records.values() if r["contender"].startswith(OURS) and "accurate" in r]
    yield _all_of(
        "Errors of qlayers within bounds", {f"{r['group']} {r['case']} ({r['contender']})": r["accurate"] for r in ours}
    )


def table(run):
    text = cells.table("#### Targets", [*(_gpu(run) if run.on_gpu else _cpu(run)), *_everywhere(run)])
    failed = [
        f"{r['contender']} on {r['group']} {r['case']}"
        for r in run.records.values()
        if r.get("left_out") == "failed" or r.get("accurate") is False
    ]
    return text + (f"\n\n**Failed or inaccurate in this run:** {'; '.join(dict.fromkeys(failed))}." if failed else "")
