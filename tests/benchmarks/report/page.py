"""Write each device's section of the page, leaving everything outside its markers as it is."""

import argparse
import re
from pathlib import Path

from tests.benchmarks.report import charts, results, summary, tables, targets

PAGE = Path(__file__).parents[3] / "docs" / "performance.md"
_SECTIONS = {"cpu": "cpu", "cuda": "gpu"}


def _section(run, huge, folder, full):
    def chart(draw, stem, description):
        path = f"images/{stem}-{_SECTIONS[run.setup['device']]}.png"
        return f"![{description}]({path})" if draw(run, folder / path) else ""

    parts = [
        tables.setup(run),
        chart(charts.headline, "speed", "Speed of qlayers against the fastest rival on each job and workload"),
        summary.contests(run, huge),
        summary.rest(run),
        chart(charts.sweeps, "sweeps", "Times of qlayers and the fastest rival as each size grows"),
        targets.failures(run),
    ]
    if full:
        parts += [table(run) for table in (targets.table, *tables.DETAILS)]
    return "\n\n".join(part for part in parts if part)


def _splice(page, name, section):
    begin, end = f"<!-- generated: {name} -->", f"<!-- end of generated: {name} -->"
    block = f"{begin}\n\n{section}\n\n{end}"
    if begin not in page and end not in page:
        return f"{page}\n### {name.upper()}\n\n{block}\n"
    spliced, count = re.subn(f"{begin}.*?{end}", lambda _: block, page, flags=re.DOTALL)
    if count != 1:
        raise ValueError(f"the page must hold {begin} and then {end}, once each")
    return spliced


def write(paths, page, full=False):
    runs = results.load(paths)
    if page.resolve() == PAGE.resolve() and any(run.setup["tiny"] for run in runs.values()):
        raise ValueError("results of --tiny say nothing about speed; write them elsewhere with --page")
    if ("cpu", True) in runs and ("cpu", False) not in runs:
        raise ValueError("results under THP_MEM_ALLOC_ENABLE=1 are shown beside an ordinary run; give its file too")
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for device, name in _SECTIONS.items():
        if run := runs.get((device, False)) or runs.get((device, True)):
            huge = runs.get(("cpu", True)) if device == "cpu" else None
            text = _splice(text, name, _section(run, huge, page.parent, full))
            print(f"{tables.setup(run)}\n\n{targets.table(run)}\n")
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text, encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files from --benchmark-json; later ones win")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to write; charts go in images/ beside it")
    parser.add_argument("--full", action="store_true", help="add every other table: rivals, errors, functions")
    options = parser.parse_args(arguments)
    try:
        write(options.results, options.page, options.full)
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    print(f"Wrote {options.page}")
