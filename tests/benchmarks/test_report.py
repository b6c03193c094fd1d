"""The report, on made-up times."""

import shutil

import pytest

from tests.benchmarks import report

MILLISECONDS = {"qlayers": 10, "plain": 40, "plain compiled": 26, "naive": 900, "PennyLane": 20}


def contest(job="evolve", way="eager", milliseconds=MILLISECONDS, **details):
    records = {name: {"seconds": time / 1e3} | details.get(name, {}) for name, time in milliseconds.items()}
    return report.Contest(way, job, {"B": 2}, records)


def run_of(*contests, later=(), **setup):
    trials = [*((c.way, c.job) for c in contests), *later]
    facts = dict(device="cpu", hardware="Some CPU", backend="native", versions={}, tiny=False, trials=trials)
    return report.Run(facts | setup, {(c.way, c.job): c for c in contests})


def test_a_ratio_is_to_the_fastest_rival_and_never_to_pennylane():
    row = "| evolve | B2 | 10.0 | 26.0 (plain compiled) | **2.60×** | 90× | 2.00× |"
    assert row in report.page(run_of(contest()))


def test_the_summary_has_the_geometric_mean_the_worst_and_what_time_cut_off():
    run = run_of(contest(), contest("povm", milliseconds={"qlayers": 26, "plain": 10}), later=[("eager", "unitary")])
    assert "| 2 of 3 | **1.00×** | 0.38× (povm) |" in report.summary(run)


def test_a_wrong_result_has_no_ratio_and_is_named():
    wrong = report.Contest("eager", "povm", {}, {"qlayers": {"fault": "far off"}, "plain": {"seconds": 1}})
    text = report.page(run_of(contest(), wrong))
    assert "| povm |" not in text and "| 1 of 2 |" in text and "far off" in text


def test_a_rival_outside_a_graph_is_marked():
    graphs = contest(way="graphs", milliseconds={"qlayers": 1, "plain": 7}, plain={"captured": False})
    assert "| 7.00×† |" in report.page(run_of(contest(), graphs))


def test_jobs_that_need_more_memory_are_named():
    def needing(job, mebibytes):
        scratch = {"qlayers": {"scratch": mebibytes * 2**20}, "plain": {"scratch": 5 * 2**20}}
        return contest(job, milliseconds={"qlayers": 1, "plain": 2}, **scratch)

    text = report.in_brief(run_of(needing("evolve", 5), needing("povm", 7)))
    assert "povm" in text and "evolve" not in text


def test_publishing_keeps_the_prose_and_the_other_device(tmp_path):
    (tmp_path / "docs").mkdir()
    pages = tmp_path / "README.md", tmp_path / "docs" / "performance.md"
    pages[0].write_text("# qlayers\n<!-- generated: speed -->\n| New nets | 5 |\n<!-- end of generated: speed -->\n")
    shutil.copy(report.ROOT / "docs" / "performance.md", pages[1])
    report.publish(run_of(contest(), device="cuda", hardware="Some GPU"), tmp_path)
    report.publish(run_of(contest(), hardware="Old CPU"), tmp_path)
    report.publish(run_of(contest()), tmp_path)
    readme, manual = (page.read_text(encoding="utf-8") for page in pages)
    assert "Some CPU" in readme and "Some GPU" not in readme and readme.startswith("# qlayers")
    assert "Some CPU" in manual and "Some GPU" in manual and "Old CPU" not in readme + manual
    assert readme.count("(evolve) |\n| New nets | 5 |") == 1
    with pytest.raises(ValueError, match="--tiny"):
        report.publish(run_of(contest(), tiny=True), tmp_path)
