"""Read results and set qlayers beside its rivals."""

import json
import statistics
from dataclasses import dataclass, field

from tests.benchmarks.names import BOTH, FORWARD, JOB_GROUPS, OURS


def geometric_mean(values):
    values = [value for value in values if value is not None]
    return statistics.geometric_mean(values) if values else None


def quotient(above, below):
    """The ratio of two records' times, if both were timed."""
    timed = above and below and "seconds" in above and "seconds" in below
    return above["seconds"] / below["seconds"] if timed else None


@dataclass
class Contest:
    """The records of one pass over one case, by contender."""

    name: str
    records: dict[str, dict]

    @property
    def ours(self):
        return self.records[OURS]

    @property
    def rivals(self):
        return [record for name, record in self.records.items() if not name.startswith(OURS)]

    def fastest(self, onednn=True):
        if any(record.get("left_out") == "time" for record in self.rivals):
            return None  # the fastest may be among those that were cut off
        timed = [r for r in self.rivals if "seconds" in r and (onednn or "oneDNN" not in r["contender"])]
        return min(timed, key=lambda record: record["seconds"], default=None)

    def ratio(self, onednn=True):
        return quotient(self.fastest(onednn), self.ours)

    def over_ours(self, contender):
        return quotient(self.records.get(contender), self.ours)

    def leanest(self):
        measured = [record for record in self.rivals if record.get("scratch") is not None]
        return min(measured, key=lambda record: record["scratch"], default=None)


@dataclass
class Run:
    """All results from one device under one page size."""

    setup: dict
    machine: dict
    records: dict[tuple, dict] = field(default_factory=dict)

    @property
    def on_gpu(self):
        return self.setup["device"] == "cuda"

    @property
    def hardware(self):
        threads = "one thread" if self.setup["threads"] == 1 else f"{self.setup['threads']} threads"
        return self.setup["gpu"] or f"{self.machine['cpu'].get('brand_raw', 'CPU')}, {threads}"

    def contests(self, group, pass_=BOTH):
        """The cases of a group on which qlayers was timed, by name."""
        found = {}
        for record in self.records.values():
            if record["group"] == group and record["timed"] == pass_:
                found.setdefault(record["case"], {})[record["contender"]] = record
        return {name: Contest(name, records) for name, records in found.items() if "seconds" in records.get(OURS, {})}

    def jobs(self, passes=(BOTH, FORWARD)):
        """The jobs that train, and then those that serve."""
        return {name: c for pass_ in passes for group in JOB_GROUPS for name, c in self.contests(group, pass_).items()}

    def bandwidth(self):
        copy = self.contests("bandwidth", "copy").get("copy")
        return copy and copy.ours["traffic"] / copy.ours["seconds"]

    def share_of_bandwidth(self, name, pass_):
        contest = self.contests("nine", pass_).get(name)
        return contest and self.bandwidth() and contest.ours["traffic"] / contest.ours["seconds"] / self.bandwidth()


def load(paths):
    """Merge files into a `Run` for each (device, huge pages). A later time replaces an earlier one."""
    runs = {}
    for path in paths:
        data = json.loads(path.read_text(encoding="utf-8"))
        if "setup" not in data:
            raise ValueError(f"{path} was not written by `pytest tests/benchmarks --benchmark-json=...`")
        setup = data["setup"]
        new = Run(setup, data["machine_info"])
        run = runs.setdefault((setup["device"], setup["huge_pages"]), new)
        if (run.hardware, run.setup["tiny"]) != (new.hardware, setup["tiny"]):
            raise ValueError(f"{path} comes from other hardware or sizes than an earlier file; report them apart")
        timed = [entry["extra_info"] | {"seconds": entry["stats"]["median"]} for entry in data["benchmarks"]]
        for record in (*timed, *data["left_out"]):
            key = record["group"], record["case"], record["contender"], record["timed"]
            if "seconds" in record or "seconds" not in run.records.get(key, {}):
                run.records[key] = record
    return runs
