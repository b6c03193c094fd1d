"""Programs for runtimes that have no Python."""

from qlayers.export.program import export

__all__ = ["export"]
