"""The tables that `--full` adds to a device's section."""

from tests.benchmarks.names import BOTH, FORWARD, GRAPH, OLD, ONE_THREAD, OTHER_ALGEBRA
from tests.benchmarks.report.cells import (
    ABSENT,
    error,
    memory,
    microseconds,
    milliseconds,
    named,
    outcome,
    percent,
    shape,
    table,
    times,
)
from tests.benchmarks.report.results import geometric_mean, quotient


def setup(run):
    facts = run.setup
    versions = facts["versions"] | {"Python": run.machine["python_version"]}
    cpu = run.machine["cpu"]
    chip = "" if run.on_gpu else f" (family {cpu.get('family')}, model {cpu.get('model')}, {facts['simd']})"
    copy = f" A plain copy moves {run.bandwidth() / 1e9:,.0f} GB/s, read plus written." if run.bandwidth() else ""
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{run.hardware}{chip}; {listed}; the `{facts['backend']}` back end.{copy} Times are in milliseconds."


def against_the_fastest(contest):
    return {
        "Case": contest.name,
        "Shape": shape(contest.ours),
        "qlayers": milliseconds(contest.ours),
        "Fastest rival": named(contest.fastest()),
        "Ratio": times(contest.ratio()),
    }


def with_mean(contests, row, **columns):
    """Rows for the contests, with further columns of ratios, and the geometric means below."""
    rows = [row(c) | {name: times(ratio(c)) for name, ratio in columns.items()} for c in contests.values()]
    ratios = {"Ratio": lambda contest: contest.ratio()} | columns
    means = {name: geometric_mean(map(ratio, contests.values())) for name, ratio in ratios.items()}
    last = dict.fromkeys(rows[0], "") | {"Case": "**Geometric mean**"} if rows else {}
    empty = {name for name in last if all(row[name] == ABSENT for row in rows)}
    last |= {name: f"**{times(mean)}**" for name, mean in means.items()} | dict.fromkeys(empty, ABSENT)
    return [*rows, last] if rows else []


def _in_brief(contest):
    return against_the_fastest(contest) | {"Shape": ABSENT}


def jobs(run):
    rows = [
        {
            "Case": name,
            "Ratio in the old spelling": times(quotient(contest.fastest(), contest.records.get(OLD))),
            "Naive": outcome(contest.records.get("naive")),
            "Against naive": times(contest.over_ours("naive")),
            "Error": error(contest.ours),
        }
        for name, contest in run.jobs().items()
    ]
    return table("#### More on the whole jobs", rows)


def every_rival(run):
    rows = [
        {"Case": name} | {record["contender"]: outcome(record) for record in contest.rivals}
        for name, contest in run.contests("nine").items()
    ]
    return table("#### More on the nine workloads\n\nEvery rival, forward plus backward:", rows)


def forward(run):
    def row(contest):
        return _in_brief(contest) | {"Naive": outcome(contest.records.get("naive"))}

    return table("Forward alone:", with_mean(run.contests("nine", FORWARD), row))


def _memory_and_errors(contest):
    return {
        "Scratch": memory(contest.ours.get("scratch")),
        "Leanest rival's": named(contest.leanest(), lambda record: memory(record["scratch"])),
        "Error": error(contest.ours),
        "Fastest rival's error": error(contest.fastest()),
    }


def memory_and_errors(run):
    rows = [
        {"Case": name}
        | _memory_and_errors(contest)
        | {"Naive scratch": memory(contest.records.get("naive", {}).get("scratch"))}
        for name, contest in run.contests("nine").items()
    ]
    return table("Scratch memory, and the worst row's error in the output or any gradient:", rows)


def hardware_use(run):
    rows = []
    for name, contest in run.contests("nine").items():
        alone, streams = contest.records.get(ONE_THREAD), name in ("superpose", "density-thin")
        row = {
            "Case": name,
            "One thread": milliseconds(alone),
            "Gain from threads": times(quotient(alone, contest.ours)),
        }
        for pass_ in (FORWARD, BOTH):
            row[f"Share of copy bandwidth, {pass_}"] = percent(run.share_of_bandwidth(name, pass_) if streams else None)
        if alone or streams:
            rows.append(row)
    return table("Use of the hardware by qlayers:", rows)


def graphs(run):
    def row(contest):
        waiting = [record["contender"] for record in contest.rivals if record.get("left_out") == "waits"]
        return _in_brief(contest) | {"Cannot be captured": ", ".join(waiting) or ABSENT}

    rows = [row(contest) for contest in (run.contests("nine", GRAPH) | run.jobs([GRAPH])).values()]
    return table("The same steps with both sides replayed as CUDA graphs, where qlayers can be captured:", rows)


def _left_out(contest):
    """The formulas that were not timed, each named once, with the bytes of those that do not fit."""
    formulas = {record["contender"].split()[0]: record for record in contest.rivals if "left_out" in record}
    notes = [name if r["left_out"] == "estimate" else f"{name} ({outcome(r)})" for name, r in formulas.items()]
    return ", ".join(notes) or ABSENT


def sweeps(run):
    def row(contest):
        return against_the_fastest(contest) | {"Algebra": contest.ours.get("algebra") or ABSENT}

    contests = run.contests("sweep")
    rows = with_mean(contests, row)
    for cells, contest in zip(rows, contests.values(), strict=False):
        cells["The other algebra takes"] = times(contest.over_ours(OTHER_ALGEBRA))
        cells["Left out"] = _left_out(contest)
    others = {name: gain for name, c in contests.items() if (gain := c.over_ours(OTHER_ALGEBRA)) is not None}
    shapes = "each shape" if run.setup["static_sweeps"] else "dynamic shapes"
    caption = f"#### Sweeps\n\nForward plus backward, with the rivals compiled for {shapes}."
    if others:
        worst = min(others, key=others.get)
        right = sum(gain >= 1 for gain in others.values())
        caption += f" The cost model picks the faster algebra at {right} of {len(others)} points."
        if others[worst] < 1:
            caption += f" Its worst pick, on {worst}, takes {times(1 / others[worst])} as long as the other."
    return table(caption, rows)


def others(run):
    titles = {
        "bag": "`ComplexEmbeddingBag`, ",
        "entropy": "",
        "precision": "",
        "attention": "attention beside dot products, ",
        "largest": "largest batch for naive, ",
        "examples": "a training step of ",
    }
    rows = []
    for group, title in titles.items():
        for name, contest in (run.contests(group) | run.contests(group, "step")).items():
            row = against_the_fastest(contest) | _memory_and_errors(contest) | {"Case": title + name}
            rows.append(row | {"Left out": _left_out(contest)})
    return table("#### Other layers and settings\n\nForward plus backward:", rows)


def overhead(run):
    rows = [
        {
            "Case": f"{name}, {pass_}",
            "Shape": shape(contest.ours),
            "qlayers": microseconds(contest.ours),
            "Eager torch": microseconds(contest.fastest()),
            "Ratio": times(contest.ratio()),
        }
        for pass_ in (FORWARD, BOTH)
        for name, contest in run.contests("overhead", pass_).items()
    ]
    return table("Tiny calls, in microseconds:", rows)


def functions(run):
    rows = {}
    for pass_ in (FORWARD, BOTH):
        for name, contest in run.contests("functions", pass_).items():
            rows.setdefault(name, {"Case": name, "Shape": shape(contest.ours)}).update(
                {pass_.capitalize(): microseconds(contest.ours), f"Ratio, {pass_}": times(contest.ratio())}
            )
    caption = "#### Every other function\n\nMicroseconds of qlayers, and its ratio against a few lines of eager torch:"
    return table(caption, list(rows.values()))


DETAILS = (jobs, every_rival, forward, graphs, memory_and_errors, hardware_use, others, overhead, functions, sweeps)
