"""Print the results of `python -m tests.benchmarks` as Markdown, or write them into the manual and the README."""

import argparse
import json
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.suite import JOBS, TRAINING
from tests.benchmarks.trial import BYSTANDERS, NAIVE, OURS, PENNYLANE

ROOT = Path(__file__).parents[2]
GROUPS = {
    "batches": "Jobs on padded or ragged batches",
    "toolbox": "Jobs with evolution, channels and spectra",
    "blocks": "Jobs with attention, recurrence and other blocks",
    "circuits": "Parametrised circuits",
    "nets": "Nets from the literature",
    "serving": "Serving and search",
    "tiny": "The jobs at tiny sizes",
    "calls": "Single calls on large, full batches",
}
OTHER_WAYS = {"graphs": "In CUDA graphs", "batch16": "At 16× the batch", "inference": "Inference"}
OTHER_WAYS |= {"reference": "Without kernels"}
ABSENT = "–"
MEMORY_RESOLUTION = 2**20


@dataclass
class Contest:
    """The results of one job in one way."""

    way: str
    job: str
    sizes: dict[str, int]
    contenders: dict[str, dict] = field(default_factory=dict)
    failed: str | None = None

    def of(self, contender, figure="seconds"):
        return self.contenders.get(contender, {}).get(figure)

    @property
    def fastest(self):
        rivals = [name for name in self.contenders if name not in (OURS, *BYSTANDERS) and self.of(name)]
        return min(rivals, key=self.of, default=None)

    def against(self, contender):
        return self.of(contender) / self.of(OURS) if self.of(contender) and self.of(OURS) else None

    @property
    def ratio(self):
        return self.against(self.fastest)

    @property
    def scratch(self):
        return self.of(OURS, "scratch"), self.of(self.fastest, "scratch")

    def remarks(self, kind):
        return [f"{name}: {self.of(name, kind)}" for name in self.contenders if self.of(name, kind)]

    @property
    def faults(self):
        return [self.failed] if self.failed else self.remarks("fault")


@dataclass
class Run:
    setup: dict
    contests: dict[tuple[str, str], Contest]

    def select(self, way, *groups):
        """The contests that have a ratio."""
        return [c for c in self.contests.values() if c.way == way and JOBS[c.job].group in groups and c.ratio]

    def planned(self, way, group):
        return sum(each == way and JOBS[job].group == group for each, job in self.setup["trials"])


def load(path):
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    if not lines or "hardware" not in lines[0]:
        raise ValueError(f"{path} was not written by `python -m tests.benchmarks`")
    return Run(lines[0], {(line["way"], line["job"]): Contest(**line) for line in lines[1:]})


def _digits(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def times(ratio):
    return ABSENT if ratio is None else f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.2f}×"


def mean(ratios):
    ratios = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(ratios) if ratios else None


def table(rows):
    """From one dict a row. A column that is empty throughout is left out."""
    columns = [name for name in rows[0] if any(row[name] != ABSENT for row in rows)] if rows else []
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _worst(contests):
    worst = min(contests, key=lambda contest: contest.ratio)
    return f"{times(worst.ratio)} ({worst.job})"


def summary(run):
    """One row a group. The count shows where time ran out."""
    rows = []
    for group, title in GROUPS.items():
        if contests := run.select("eager", group):
            planned = run.planned("eager", group)
            count = f"{len(contests)}" + (f" of {planned}" if len(contests) < planned else "")
            middle = f"**{times(mean(contest.ratio for contest in contests))}**"
            rows.append({"": title, "Cases": count, "Geometric mean": middle, "Worst": _worst(contests)})
    return table(rows)


def in_brief(run):
    """Sentences on the other ways, on PennyLane and on memory."""
    found, everything = [], run.select("eager", *GROUPS)
    for way, opening in {
        "graphs": "With both sides in CUDA graphs,",
        "batch16": "At 16 times the batch,",
        "inference": "For the nets at inference,",
        "reference": "Without the kernels, as on a machine with no compiler, and against eager rivals,",
    }.items():
        if contests := run.select(way, *GROUPS):
            middle = times(mean(contest.ratio for contest in contests))
            found.append(f"{opening} the mean of {len(contests)} cases is {middle} and the worst {_worst(contests)}.")
    if ratios := [ratio for contest in everything if (ratio := contest.against(PENNYLANE))]:
        found.append(f"Against PennyLane's `default.qubit`, the circuits' mean is {times(mean(ratios))}.")
    if pairs := {c.job: c.scratch for c in run.select("eager", *TRAINING) if None not in c.scratch}:
        larger = [job for job, (ours, theirs) in pairs.items() if ours > theirs + MEMORY_RESOLUTION]
        count = f"{len(pairs) - len(larger)} of the {len(pairs)} jobs"
        exceptions = f"; it needs more in {', '.join(larger)}" if larger else ""
        found.append(f"In {count}, qlayers needs no more working memory than the fastest rival{exceptions}.")
    return "\n".join(f"- {sentence}" for sentence in found)


def _other_way(contest):
    if contest is None or contest.ratio is None:
        return ABSENT
    marks = {contest.fastest: "†", OURS: "‡"}
    return times(contest.ratio) + "".join(marks[name] for name in marks if contest.of(name, "captured") is False)


def _row(run, contest):
    measured = None not in contest.scratch and JOBS[contest.job].group != "tiny"
    return {
        "Case": contest.job,
        "Sizes": " ".join(f"{axis}{size}" for axis, size in contest.sizes.items()),
        "qlayers, ms": _digits(1e3 * contest.of(OURS)),
        "Fastest rival, ms": f"{_digits(1e3 * contest.of(contest.fastest))} ({contest.fastest})",
        "Ratio": f"**{times(contest.ratio)}**",
        **{title: _other_way(run.contests.get((way, contest.job))) for way, title in OTHER_WAYS.items()},
        "Against naive": times(contest.against(NAIVE)),
        "Against PennyLane": times(contest.against(PENNYLANE)),
        "Scratch, MiB": " / ".join(f"{size / 2**20:,.0f}" for size in contest.scratch) if measured else ABSENT,
    }


def _caveats(run):
    found = []
    if run.select("graphs", *GROUPS):
        found.append("† The rival waits for the device, so it ran outside a graph. ‡ The same holds for our side.")
    for contest in run.contests.values():
        place = f"{contest.job} ({contest.way})"
        found += [f"**Failed** in {place}: {fault}." for fault in contest.faults]
        found += [f"Left out of {place}: {reason}." for reason in contest.remarks("left_out")]
    if missing := len(run.setup["trials"]) - len(run.contests):
        found.append(f"Time ran out before the last {missing} of the {len(run.setup['trials'])} trials.")
    return found


def _machine(run):
    versions = ", ".join(f"{name} {version}" for name, version in run.setup["versions"].items())
    return f"Measured in one run on {run.setup['hardware']}, with {versions} and the `{run.setup['backend']}` back end."


def page(run):
    parts = [_machine(run), summary(run), in_brief(run)]
    for group, title in GROUPS.items():
        if contests := run.select("eager", group):
            parts += [f"#### {title}", table([_row(run, contest) for contest in contests])]
    return "\n\n".join(filter(None, [*parts, *_caveats(run)]))


def headline(run, readme):
    """The README's row for new nets is kept as it is, since a net is new only once."""
    kept = re.findall(r"^\| New nets.*$", readme, re.MULTILINE)
    opening = (
        "The table shows how many times faster qlayers is than the fastest plain torch that we could write, eager or "
        f"compiled, on {run.setup['hardware']}. A time covers a forward and a backward pass in float32. The nets also "
        "take a step of Adam, and serving has no backward pass."
    )
    return "\n\n".join(filter(None, [opening, "\n".join([summary(run), *kept]), in_brief(run)]))


def _spliced(path, name, section):
    begin, end = f"<!-- generated: {name} -->", f"<!-- end of generated: {name} -->"
    block = f"{begin}\n\n{section}\n\n{end}"
    text, count = re.subn(f"{begin}.*?{end}", lambda _: block, path.read_text(encoding="utf-8"), flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"{path} must hold {begin} and then {end}, once each")
    return text


def publish(run, root=ROOT):
    """Rewrite the device's section of the manual, and for a CPU the README's table. The prose around them stays."""
    if run.setup["tiny"]:
        raise ValueError("the results of --tiny say nothing about speed")
    on_cpu, manual, readme = run.setup["device"] == "cpu", root / "docs" / "performance.md", root / "README.md"
    texts = {manual: _spliced(manual, "cpu" if on_cpu else "gpu", page(run))}
    if on_cpu:
        texts[readme] = _spliced(readme, "speed", headline(run, readme.read_text(encoding="utf-8")))
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--publish", action="store_true", help="also rewrite docs/performance.md and README.md")
    options = parser.parse_args(arguments)
    try:
        run = load(options.results)
        if options.publish:
            publish(run)
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    print(page(run))


if __name__ == "__main__":
    main()
