"""What mkdocs.yml adds to the build of the site."""

from pathlib import Path
from typing import Any

import griffe

FIRST = ["index", "install", "concepts", "tutorial", "choosing", "states", "spectra", "blocks", "circuits", "recipes"]
FIRST += ["plots", "torch", "serving", "checkpoints", "gpu", "porting", "examples"]


def on_config(config: Any) -> None:
    """List every page: those in FIRST, the others by name, then the reference."""
    docs = Path(config.docs_dir)
    names = sorted(page.stem for page in docs.glob("*.md") if page.stem != "contributing")
    names.sort(key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST))
    reference = {"API reference": [f"api/{name}.md" for name in ("layers", "functional", "plot")]}
    config.nav = [*(f"{name}.md" for name in names), "contributing.md", reference]


class Docstrings(griffe.Extension):
    """Show an "Example:" as code, which griffe does only for the plural, and show each `forward`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is None and obj.name == "forward":
            obj.docstring = griffe.Docstring("The arguments of a call to the layer.", parent=obj)
        elif obj.docstring is not None:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
