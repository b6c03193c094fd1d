"""The tables of one device's section."""

from tests.benchmarks.names import BOTH, FORWARD, GRAPH, GROUPS, JOB_GROUPS, OLD, ONE_THREAD, OTHER_ALGEBRA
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


def _against_the_fastest(contest):
    return {
        "Case": contest.name,
        "Shape": shape(contest.ours),
        "qlayers": milliseconds(contest.ours),
        "Fastest rival": named(contest.fastest()),
        "Ratio": times(contest.ratio()),
    }


def _with_mean(contests, row, **columns):
    """Rows for the contests, with further columns of ratios, and the geometric means below."""
    rows = [row(c) | {name: times(ratio(c)) for name, ratio in columns.items()} for c in contests.values()]
    ratios = {"Ratio": lambda contest: contest.ratio()} | columns
    means = {name: geometric_mean(map(ratio, contests.values())) for name, ratio in ratios.items()}
    last = dict.fromkeys(rows[0], "") | {"Case": "**Geometric mean**"} if rows else {}
    empty = {name for name in last if all(row[name] == ABSENT for row in rows)}
    last |= {name: f"**{times(mean)}**" for name, mean in means.items()} | dict.fromkeys(empty, ABSENT)
    return [*rows, last] if rows else []


def _without_onednn(run):
    return {} if run.on_gpu else {"Without oneDNN": lambda contest: contest.ratio(onednn=False)}


def _in_brief(contest):
    return _against_the_fastest(contest) | {"Shape": ABSENT}


def _job(contest):
    naive = contest.records.get("naive")
    return _against_the_fastest(contest) | {
        "Naive": outcome(naive),
        "Scratch": memory(contest.ours.get("scratch")),
        "Fastest rival's scratch": memory((contest.fastest() or {}).get("scratch")),
        "Error": error(contest.ours),
    }


def jobs(run):
    columns = {
        "Ratio in the old spelling": lambda contest: quotient(contest.fastest(), contest.records.get(OLD)),
        "Against naive": lambda contest: contest.over_ours("naive"),
    }
    sets = {f"{GROUPS[group].capitalize()}, forward plus backward:": run.contests(group) for group in JOB_GROUPS}
    sets["Serving a frozen net:"] = run.jobs([FORWARD])
    parts = [table(caption, _with_mean(contests, _job, **columns)) for caption, contests in sets.items() if contests]
    return "\n\n".join(["#### Whole jobs", *parts]) if parts else ""


def nine(run):
    rows = _with_mean(run.contests("nine"), _against_the_fastest, **_without_onednn(run))
    return table("#### The nine workloads\n\nForward plus backward:", rows)


def every_rival(run):
    rows = [
        {"Case": name} | {record["contender"]: outcome(record) for record in contest.rivals}
        for name, contest in run.contests("nine").items()
    ]
    return table("Every rival, forward plus backward:", rows)


def forward(run):
    def row(contest):
        return _in_brief(contest) | {"Naive": outcome(contest.records.get("naive"))}

    return table("Forward alone:", _with_mean(run.contests("nine", FORWARD), row))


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


def huge_pages(run):
    sets = {group: _with_mean(run.contests(group), _in_brief) for group in JOB_GROUPS}
    sets["nine"] = _with_mean(run.contests("nine"), _in_brief, **_without_onednn(run))
    parts = [table(f"{GROUPS[group].capitalize()}, forward plus backward:", rows) for group, rows in sets.items()]
    parts.append(table("Serving a frozen net:", _with_mean(run.jobs([FORWARD]), _in_brief)))
    caption = "#### With huge pages\n\nA second run, with `THP_MEM_ALLOC_ENABLE=1` for both sides."
    return "\n\n".join([caption, *filter(None, parts)])


def _left_out(contest):
    """The formulas that were not timed, each named once, with the bytes of those that do not fit."""
    formulas = {record["contender"].split()[0]: record for record in contest.rivals if "left_out" in record}
    notes = [name if r["left_out"] == "estimate" else f"{name} ({outcome(r)})" for name, r in formulas.items()]
    return ", ".join(notes) or ABSENT


def sweeps(run):
    def row(contest):
        return _against_the_fastest(contest) | {"Algebra": contest.ours.get("algebra") or ABSENT}

    contests = run.contests("sweep")
    rows = _with_mean(contests, row, **_without_onednn(run))
    for cells, contest in zip(rows, contests.values(), strict=False):
        cells["The other algebra takes"] = times(contest.over_ours(OTHER_ALGEBRA))
        cells["Left out"] = _left_out(contest)
    others = {name: gain for name, c in contests.items() if (gain := c.over_ours(OTHER_ALGEBRA)) is not None}
    shapes = "each shape" if run.setup["static_sweeps"] else "dynamic shapes"
    caption = f"Forward plus backward, with the rivals compiled for {shapes}."
    if others:
        worst = min(others, key=others.get)
        right = sum(gain >= 1 for gain in others.values())
        caption += f" The cost model picks the faster algebra at {right} of {len(others)} points."
        if others[worst] < 1:
            caption += f" Its worst pick, on {worst}, takes {times(1 / others[worst])} as long as the other."
    return table(caption, rows)


def training(run):
    contest = run.contests("training", "step").get("classifier")
    if not contest:
        return ""
    row = {
        "Shape": shape(contest.ours),
        "Step": milliseconds(contest.ours),
        "Peak memory": memory(contest.ours["peak"]),
    }
    return table("#### A whole training step", [row])


def examples(run):
    rows = [_against_the_fastest(contest) for contest in run.contests("examples", "step").values()]
    return table("#### A training step of the examples that no job covers", rows)


def others(run):
    titles = {
        "bag": "`ComplexEmbeddingBag`, ",
        "entropy": "",
        "precision": "",
        "largest": "largest batch for naive, ",
    }
    rows = []
    for group, title in titles.items():
        for name, contest in run.contests(group).items():
            row = _against_the_fastest(contest) | _memory_and_errors(contest) | {"Case": title + name}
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
