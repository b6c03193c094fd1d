"""Every contender of every job gives the right numbers, and a run keeps what it has done."""

import os
import time
from dataclasses import replace

import pytest

from tests.benchmarks import __main__ as program
from tests.benchmarks import jobs, meters, report, suite, trial

# Jobs that differ only in their sizes are the same when tiny, and the ways for a GPU differ little without one.
KINDS = {(maker.group, maker.kind): name for name, maker in suite.JOBS.items() if maker.group != "tiny"}.values()
FEW = ("text-small", "serve-one", "circuit-small", "graph-small", "dual-small", "evolve-tiny")


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        tiny = metafunc.config.option.tiny
        trials = suite.trials(for_gpu=tiny or jobs.DEVICE == "cuda")
        kept = [(way, job) for way, job in trials if not tiny or job in FEW or (way == "eager" and job in KINDS)]
        metafunc.parametrize("way, job", kept)


def test_all_contenders_agree(way, job, pytestconfig):
    contest = report.Contest(way, job, {}, trial.run(way, job, 0, pytestconfig.option.tiny))
    assert contest.faults == contest.remarks("left_out") == []
    assert contest.ratio > 0


def test_a_wrong_contender_is_not_timed(monkeypatch):
    def spoiled(**sizes):
        job = jobs.evolve(**sizes)
        return replace(job, rivals=job.rivals | {"wrong": lambda: 1.01 * job.ours()}, compiled={})

    monkeypatch.setitem(suite.JOBS, "evolve", replace(suite.JOBS["evolve"], kind=spoiled))
    contest = report.Contest("eager", "evolve", {}, trial.run("eager", "evolve", 0, tiny=True))
    assert contest.of("wrong") is None and contest.fastest == "operators evolved"
    assert len(contest.faults) == 1


def test_a_rival_that_waits_runs_outside_a_graph(monkeypatch):
    verdicts, replayed = iter([False, False, True, False, True]), []
    monkeypatch.setattr(trial, "DEVICE", "cuda")
    monkeypatch.setattr(meters, "waits_for_gpu", lambda _: next(verdicts))
    monkeypatch.setattr(meters, "as_cuda_graph", lambda step: lambda: replayed.append(step))
    found = trial.run("graphs", "text-small", 0, tiny=True)
    assert [name for name in found if not found[name]["captured"]] == ["distinct words", "distinct words compiled"]
    assert len(replayed) == 3 and all("seconds" in record for record in found.values())


def test_a_run_outlives_a_crash_and_stops_at_its_deadline():
    # `eval` stands in for a trial, since a new process can import it. The "way" is then the code to run.
    codes = ["__import__('os').getpid()", "__import__('os')._exit(1)", "__import__('os').getpid()"]
    first, crash, second = program.results([(code, None) for code in codes], time.monotonic() + 600, run=eval)
    assert "failed" in crash and len({first["contenders"], second["contenders"], os.getpid()}) == 3
    start = time.monotonic()
    assert list(program.results([("__import__('time').sleep(600)", None)], start + 0.5, run=eval)) == []
    assert time.monotonic() - start < 300


def test_a_run_and_its_report(tmp_path, capsys):
    assert program.main([str(tmp_path / "speed.jsonl"), "--tiny", "--compilers=1", "unitary"]) == 0
    run = report.load(tmp_path / "speed.jsonl")
    assert [way for way, _ in run.contests] == ["eager", "graphs", "batch16", "reference"]
    assert run.contests["batch16", "unitary"].sizes["B"] == 16 * run.contests["eager", "unitary"].sizes["B"]
    report.main([str(tmp_path / "speed.jsonl")])
    assert "| unitary | B6 D5 |" in capsys.readouterr().out


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="unitery"):
        program.selected(["eager", "unitery"], for_gpu=False)
