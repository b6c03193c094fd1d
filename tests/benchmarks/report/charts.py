"""The headline chart and the sweeps."""

import itertools

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from tests.benchmarks.names import OTHER_ALGEBRA, OURS
from tests.benchmarks.report import cells
from tests.benchmarks.report.results import geometric_mean

BLUE, PALE, ORANGE, GREY = "#1f5fa8", "#a9c6e8", "#d9731a", "#555555"


def _save(figure, path):
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _against_naive(contest):
    naive = contest.records.get("naive", {})
    return cells.times(contest.over_ours("naive")) if "seconds" in naive else cells.outcome(naive)


def headline(run, path):
    """Bars of the ratio to the fastest rival on the nine workloads. Return whether there was anything to draw."""
    contests = [contest for contest in run.contests("nine").values() if contest.ratio()]
    if not contests:
        return False
    contests.sort(key=lambda contest: contest.ratio())
    ratios = [contest.ratio() for contest in contests]
    figure = Figure((7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([contest.name for contest in contests], ratios, 0.66, color=BLUE)
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3, bbox={"color": "white", "pad": 0}, zorder=3)
    axes.axvline(1, color=ORANGE, linewidth=1.5)
    axes.set_xlim(0, 1.12 * max(1, *ratios))
    axes.set_xlabel("Time of the fastest torch rival (the line) over that of qlayers")
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(range(len(contests)), [_against_naive(contest) for contest in contests], color=GREY)
    beside.spines["right"].set_visible(False)
    beside.tick_params(length=0)
    axes.annotate("Naive torch", (1, 1), (3, 0), "axes fraction", "offset points", color=GREY, weight="bold")
    figure.suptitle(f"Against the fastest torch rival: {geometric_mean(ratios):.1f}× (geometric mean)", weight="bold")
    axes.set_title(f"{run.hardware}; forward plus backward in float32", fontsize=10, color=GREY, pad=14)
    _save(figure, path)
    return True


def _panels(contests):
    """For each workload and swept size, the contests in order of that size, the base shape included."""
    panels = {}
    for name, contest in contests.items():
        kind, axis = name.split("-")[0], contest.ours["axis"]
        if axis:
            base = [contests[f"{kind}-base"]] if f"{kind}-base" in contests else []
            panels.setdefault((kind, axis), base).append(contest)
    return {key: sorted(points, key=lambda c: c.ours["sizes"][key[1]]) for key, points in panels.items()}


def sweeps(run, path):
    """Times against each size. Return whether there was anything to draw."""
    panels = _panels(run.contests("sweep"))
    if not panels:
        return False
    lines = {
        "fastest rival": (lambda contest: contest.fastest(), {"color": ORANGE}),
        OTHER_ALGEBRA: (lambda contest: contest.records.get(OTHER_ALGEBRA), {"color": PALE, "linestyle": "--"}),
        OURS: (lambda contest: contest.ours, {"color": BLUE}),
    }
    rows = [list(row) for _, row in itertools.groupby(panels, key=lambda key: key[0])]
    figure = Figure((10, 0.6 + 2.3 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), max(map(len, rows)))
    for top, row in enumerate(rows):
        for left, (kind, axis) in enumerate(row):
            axes, points = figure.add_subplot(grid[top, left], xscale="log", yscale="log"), panels[kind, axis]
            sizes = [contest.ours["sizes"][axis] for contest in points]
            for label, (pick, style) in lines.items():
                found = [1e3 * (pick(contest) or {}).get("seconds", float("nan")) for contest in points]
                axes.plot(sizes, found, marker="o", markersize=3.5, label=label, **style)
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axes.xaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_minor_locator(NullLocator())
            axes.tick_params(labelsize=8)
            axes.set(xlabel=axis, ylabel=f"{kind}, ms" if left == 0 else None)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    _save(figure, path)
    return True
