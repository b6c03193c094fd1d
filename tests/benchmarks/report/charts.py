"""The headline chart and the sweeps."""

import itertools

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from tests.benchmarks.names import GROUPS, JOB_GROUPS, OTHER_ALGEBRA, OURS
from tests.benchmarks.report.results import geometric_mean

BLUE, PALE, ORANGE, GREY = "#1f5fa8", "#a9c6e8", "#d9731a", "#555555"


def _save(figure, path):
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def headline(run, path):
    """Bars of the ratio to the fastest rival, for each group. Return whether there was anything to draw."""
    groups = {
        group: {n: c.ratio() for n, c in run.contests(group).items() if c.ratio()} for group in (*JOB_GROUPS, "nine")
    }
    groups = {group: ratios for group, ratios in groups.items() if ratios}
    if not groups:
        return False
    figure = Figure((10, 0.5 + 2.7 * -(-len(groups) // 2)), layout="constrained")
    for position, (group, ratios) in enumerate(groups.items()):
        axes, names = figure.add_subplot(-(-len(groups) // 2), 2, position + 1), sorted(ratios, key=ratios.get)
        bars = axes.barh(names, [ratios[name] for name in names], 0.66, color=BLUE)
        axes.bar_label(bars, fmt="{:.1f}×", padding=3, bbox={"color": "white", "pad": 0}, zorder=3)
        axes.axvline(1, color=ORANGE, linewidth=1.5)
        axes.set(xlim=(0, 1.15 * max(1, *ratios.values())), xticks=[])
        axes.set_title(
            f"{GROUPS[group].capitalize()}: {geometric_mean(ratios.values()):.1f}×", fontsize=11, weight="bold"
        )
    figure.suptitle(
        f"Speed against the fastest torch rival (the line), forward plus backward. {run.hardware}", color=GREY
    )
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
