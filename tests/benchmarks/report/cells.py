"""Figures as Markdown."""

ABSENT = "–"
_REASONS = {"estimate": "skipped", "slow": "skipped", "time": "not run", "failed": "failed", "waits": "not captured"}


def _digits(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def milliseconds(record):
    return _digits(1e3 * record["seconds"]) if record and "seconds" in record else ABSENT


def microseconds(record):
    return f"{1e6 * record['seconds']:,.0f}" if record and "seconds" in record else ABSENT


def times(ratio):
    return ABSENT if ratio is None else f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.2f}×"


def percent(share):
    return ABSENT if share is None else f"{share:.0%}"


def memory(size):
    if size is None:
        return ABSENT
    return f"{_digits(size / 2**30)} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def shape(record):
    return ", ".join(f"{axis} {size:,}" for axis, size in record["sizes"].items())


def error(record):
    return f"{max(record['errors'].values()):.0e}" if record and "errors" in record else ABSENT


def outcome(record):
    """A time, or why there is none."""
    reason = record and record.get("left_out")
    if reason == "memory":
        return f"needs {memory(record['needed'])}" if "needed" in record else "out of memory"
    return _REASONS[reason] if reason else milliseconds(record)


def named(record, cell=milliseconds):
    return f"{cell(record)} ({record['contender']})" if record else ABSENT


def table(caption, rows):
    """A table from one dict a row, with no column that is empty throughout, and nothing at all without rows."""
    columns = [name for name in dict.fromkeys(name for row in rows for name in row)]
    columns = [name for name in columns if any(row.get(name, ABSENT) != ABSENT for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, ABSENT) for name in columns] for row in rows)]
    return f"{caption}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""
