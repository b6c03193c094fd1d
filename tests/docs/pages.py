"""Run the Python code of a page of the manual."""

import re
from pathlib import Path
from types import SimpleNamespace


def run_page(name):
    """Run the page's blocks in order, and return the names that they define."""
    path, names = Path(__file__).parents[2] / "docs" / name, {}
    text = path.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's own line
        exec(compile(above + block[1], path, "exec"), names)
    return SimpleNamespace(**names)
