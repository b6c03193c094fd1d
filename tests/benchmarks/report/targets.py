"""Each target beside what was measured."""

from tests.benchmarks.blocks import JOBS
from tests.benchmarks.names import BOTH, FORWARD, GROUPS, OLD, ONE_THREAD, OURS
from tests.benchmarks.report import cells
from tests.benchmarks.report.results import Contest, geometric_mean, quotient

_MEMORY_RESOLUTION = 2**20
_FIXED_COST = 50e-6  # seconds that a tiny call may lose to the checks of its arguments
_NAMED_MISSES = 10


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
    listed = f"; not {', '.join(misses)}" if 0 < len(misses) <= _NAMED_MISSES else ""
    measured = f"{len(verdicts) - len(misses)} of {len(verdicts)}{listed}"
    return _row(aim, "all", measured if verdicts else cells.ABSENT, not misses if verdicts else None)


def _mean(ratios, count):
    """A mean over only some of the cases would not be the one that the target is for."""
    return geometric_mean(ratios.values()) if sum(ratio is not None for ratio in ratios.values()) == count else None


def _as_lean(contests, pick):
    rivals = {name: pick(contest) or {} for name, contest in contests.items()}
    return {
        name: contests[name].ours["scratch"] <= rival["scratch"] + _MEMORY_RESOLUTION
        for name, rival in rivals.items()
        if rival.get("scratch") is not None
    }


def _jobs(run):
    for group, mean, least in (("batches", 2.5, 1), ("toolbox", 2.5, 1.2), ("blocks", 3, 1.2), ("circuits", 4, 2)):
        ratios, count = _ratios(run.contests(group)), sum(job.group == group and job.trains for job in JOBS.values())
        yield _at_least(f"Geometric mean of the {GROUPS[group]}", mean, _mean(ratios, count))
        yield _each(f"Each of the {GROUPS[group]}", least, ratios)
    served = _ratios(run.jobs([FORWARD]))
    yield _at_least("Serving a batch", 1, served.get("serve-batch"))
    yield _at_least("Serving one sentence", 0.5, served.get("serve-one"))
    old = {}
    for name, contest in run.contests("batches").items():
        each = [
            quotient(contest.records.get(f"every slot{way}"), contest.records.get(OLD)) for way in ("", " compiled")
        ]
        old[name] = min(filter(None, each), default=None)
    yield _each('The text jobs in the old spelling, against "every slot"', 2.5, old)
    yield _all_of("Scratch memory at most the fastest rival's, on the jobs", _as_lean(run.jobs(), Contest.fastest))


def functions_keep_up(run):
    return {
        f"{name} {pass_}": c.ours["seconds"] <= c.fastest()["seconds"] + _FIXED_COST * name.endswith("tiny")
        for pass_ in (FORWARD, BOTH)
        for name, c in run.contests("functions", pass_).items()
        if c.fastest()
    }


def _nine(run, onednn, suffix):
    ratios = _ratios(run.contests("nine"), onednn)
    yield _at_least(f"Geometric mean of the nine{suffix}", 2.5 if run.on_gpu else 2, _mean(ratios, 9))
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
    lean = _as_lean(run.contests("nine"), Contest.leanest)
    yield _all_of("Scratch memory at most the leanest rival's, on the nine", lean)
    training = run.contests("training", "step").get("classifier")
    peak = training and training.ours["peak"]
    yield _row("Peak memory of the training step", "under 2 GiB", cells.memory(peak), peak and peak < 2**31)
    yield _each("`ComplexEmbeddingBag`", 2, _ratios(run.contests("bag")))
    yield _each("Entanglement entropy", 3, _ratios(run.contests("entropy")))
    yield _each('Under autocast or `"high"`', 1, _ratios(run.contests("precision")))
    yield _each("Tiny calls against the eager expert", 1, _ratios(run.contests("overhead")))
    yield _all_of(
        f"Other functions as fast as plain torch, or tiny and within {1e6 * _FIXED_COST:.0f} µs", functions_keep_up(run)
    )
    ours = [r for r in run.records.values() if r["contender"].startswith(OURS) and "accurate" in r]
    yield _all_of(
        "Errors of qlayers within bounds", {f"{r['group']} {r['case']} ({r['contender']})": r["accurate"] for r in ours}
    )


def table(run):
    return cells.table("#### Targets", [*_jobs(run), *(_gpu(run) if run.on_gpu else _cpu(run)), *_everywhere(run)])


def failures(run):
    failed = [
        f"{r['contender']} on {r['group']} {r['case']}"
        for r in run.records.values()
        if r.get("left_out") == "failed" or r.get("accurate") is False
    ]
    return f"**Failed or inaccurate in this run:** {'; '.join(dict.fromkeys(failed))}." if failed else ""
