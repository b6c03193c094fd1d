"""Models built from qlayers, each run as `python -m examples.NAME`."""
