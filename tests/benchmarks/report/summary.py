"""What the manual shows of one device: each job and workload against its fastest rival, and the rest in brief."""

from tests.benchmarks.names import FORWARD, GRAPH, GROUPS, JOB_GROUPS, OTHER_ALGEBRA, PENNYLANE
from tests.benchmarks.report import tables, targets
from tests.benchmarks.report.cells import memory, milliseconds, shape, table, times
from tests.benchmarks.report.results import geometric_mean


def _row(contest):
    scratch = [memory((record or {}).get("scratch")).replace(" ", "") for record in (contest.ours, contest.fastest())]
    compact = shape(contest.ours).replace(", ", ";").replace(" ", "").replace(",", "").replace(";", " ")
    return tables.against_the_fastest(contest) | {"Shape": compact, "Scratch": "/".join(scratch)}


def _ratio_among(others):
    return lambda contest: others[contest.name].ratio() if contest.name in others else None


def contests(run, huge):
    def of(title, select):
        columns = {
            "Huge pages": _ratio_among(select(huge) if huge else {}),
            "As graphs": _ratio_among(run.contests("nine", GRAPH) | run.jobs([GRAPH])),
        }
        if title == GROUPS["circuits"]:
            columns["Against PennyLane"] = lambda contest: contest.over_ours(PENNYLANE)
        if title == GROUPS["nine"] and not run.on_gpu:
            columns["Without oneDNN"] = lambda contest: contest.ratio(onednn=False)
        return table(f"#### {title.capitalize()}", tables.with_mean(select(run), _row, **columns))

    parts = [of(GROUPS[group], lambda run, group=group: run.contests(group)) for group in (*JOB_GROUPS, "nine")]
    return "\n\n".join(filter(None, [*parts, of("serving a frozen net", lambda run: run.jobs([FORWARD]))]))


def _spread(title, contests):
    ratios = {name: ratio for name, contest in contests.items() if (ratio := contest.ratio())}
    if ratios:
        worst, mean = min(ratios, key=ratios.get), geometric_mean(ratios.values())
        yield {
            "Cases": title,
            "Count": str(len(ratios)),
            "Mean": times(mean),
            "Worst": f"{times(ratios[worst])} ({worst})",
        }


def rest(run):
    sets = {GROUPS[group]: run.contests(group) for group in ("sweep", "bag", "entropy", "precision", "overhead")}
    sets |= {
        GROUPS["examples"]: run.contests("examples", "step"),
        "the nine, forward alone": run.contests("nine", FORWARD),
    }
    for size in ("large", "tiny"):
        sets[f"other functions and layers, {size}"] = {
            n: c for n, c in run.contests("functions").items() if n.endswith(size)
        }
    parts = [table("#### The rest", [row for title, found in sets.items() for row in _spread(title, found)])]
    if kept_up := targets.functions_keep_up(run):
        parts.append(
            f"Forward alone and with backward, {sum(kept_up.values())} of {len(kept_up)} calls of other functions keep "
            "up with plain torch, allowing tiny ones 50 µs."
        )
    if gains := [gain for c in run.contests("sweep").values() if (gain := c.over_ours(OTHER_ALGEBRA))]:
        parts.append(
            f"In the sweeps the planner picks the faster algebra at {sum(gain >= 1 for gain in gains)} of {len(gains)} "
            f"points; its worst pick takes {times(max(1, 1 / min(gains)))} as long as the other."
        )
    if costs := [f"{times(1 / c.ratio())} at {shape(c.ours)}" for c in run.contests("attention").values() if c.ratio()]:
        parts.append(
            f"`attention`'s time over `scaled_dot_product_attention`'s on real vectors is {' and '.join(costs)}."
        )
    if step := run.contests("training", "step").get("classifier"):
        parts.append(
            f"A training step of the README's net with Adam ({shape(step.ours)}, no padding) takes "
            f"{milliseconds(step.ours)} ms, and its peak memory is {memory(step.ours['peak'])}."
        )
    return "\n\n".join(filter(None, parts))
