"""Time qlayers beside its rivals, on the GPU if there is one, and write each result to a file as it comes."""

import argparse
import contextlib
import importlib.metadata
import json
import platform
import re
import sys
import time
import traceback
from pathlib import Path

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

import qlayers
from tests.benchmarks import report, suite, trial, workers
from tests.benchmarks.jobs import DEVICE

ON_GPU = DEVICE == "cuda"
SHARE_FOR_COMPILING = 1 / 3  # of the time allowed
LONGEST_TRIAL = 600  # seconds


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.MULTILINE)) if cpuinfo.exists() else {}
    model = f"family {facts['cpu family']}, model {facts['model']}, " if "cpu family" in facts else ""
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({model}{torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def setup(tiny):
    versions = {"qlayers": qlayers.__version__, "torch": torch.__version__, "Python": platform.python_version()}
    for package in ("Triton", "PennyLane") if ON_GPU else ("PennyLane",):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = torch.cuda.get_device_name() if ON_GPU else _processor()
    return dict(device=DEVICE, hardware=hardware, backend=qlayers.active_backend(DEVICE), versions=versions, tiny=tiny)


def warm_up(trials, count, seconds, tiny):
    """A failure here shows again when the trial is timed."""
    start = time.time()
    workers.rehearse(trial.warm_up, [(way, job, tiny) for way, job in trials if way != "graphs"], count, seconds)
    # Inductor picks a GPU kernel's configuration by timing it, which was not fair on a shared device.
    for choice in Path(cache_dir()).rglob("*.best_config"):
        if choice.stat().st_mtime >= start:
            choice.unlink()


def results(trials, deadline, *arguments, run=trial.run):
    """Yield a result for each trial until the deadline.

    After a failure the rest run in a new process, because a bad address or a failed capture spoils CUDA for good.
    """
    waiting = list(trials)
    while waiting and time.monotonic() < deadline:
        with workers.pool_of(1) as pool:
            while waiting and (left := deadline - time.monotonic()) > 0:
                way, job = waiting.pop(0)
                try:
                    found = pool.submit(run, way, job, *arguments).result(min(left, LONGEST_TRIAL))
                except Exception as problem:
                    if time.monotonic() >= deadline:
                        return
                    traceback.print_exception(problem)
                    yield {"way": way, "job": job, "failed": repr(problem)[:200]}
                    break
                yield {"way": way, "job": job, "contenders": found}


def selected(words, for_gpu):
    """A word is a way, a group or a job. Without a way all are taken, and so for jobs."""
    ways, jobs = {word for word in words if word in suite.WAYS}, {word for word in words if word not in suite.WAYS}
    if unknown := jobs - {*suite.JOBS, *report.GROUPS}:
        raise ValueError(f"no way, group or job is called {', '.join(sorted(unknown))}")
    return [
        (way, job)
        for way, job in suite.trials(for_gpu)
        if (not ways or way in ways) and (not jobs or jobs & {job, suite.JOBS[job].group})
    ]


def main(arguments=None):
    names = f"ways: {', '.join(suite.WAYS)}. groups: {', '.join(report.GROUPS)}. jobs: {', '.join(suite.JOBS)}."
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__, epilog=names)
    add = parser.add_argument
    add("results", type=Path, help="the file to write, one JSON object a line")
    add("only", nargs="*", metavar="NAME", help="time only these ways, groups or jobs")
    add("--seconds", type=float, default=86400, help="stop after this long, and keep what is done")
    add("--each", type=float, default=0.3 if ON_GPU else 1.0, metavar="SECONDS", help="how long to time each trial")
    add("--compilers", type=int, default=workers.COMPILERS, metavar="N", help="first compile in this many processes")
    add("--tiny", action="store_true", help="rehearse every way at tiny sizes, without inductor")
    options = parser.parse_intermixed_args(arguments)
    deadline, tiny = time.monotonic() + options.seconds, options.tiny
    try:
        trials = selected(options.only, ON_GPU or tiny)
    except ValueError as problem:
        parser.error(str(problem))
    done, failures = 0, 0
    with options.results.open("w", encoding="utf-8") as file:
        print(json.dumps(setup(tiny) | {"trials": trials}), file=file, flush=True)
        if options.compilers:
            warm_up(trials, options.compilers, SHARE_FOR_COMPILING * options.seconds, tiny)
        for result in results(trials, deadline, 0 if tiny else options.each, tiny):
            result["sizes"] = suite.JOBS[result["job"]].sizes(tiny, suite.WAYS[result["way"]].batches)
            print(json.dumps(result), file=file, flush=True)
            contest = report.Contest(**result)
            print(f"{contest.way:10}{contest.job:20}{report.times(contest.ratio):>7}", *contest.faults, flush=True)
            done, failures = done + 1, failures + bool(contest.faults)
    print(f"{done} of {len(trials)} trials ran, and {failures} failed.")
    return 1 if failures or not done else 0


if __name__ == "__main__":
    sys.exit(main())
