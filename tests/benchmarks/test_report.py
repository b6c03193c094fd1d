"""The report, on made-up times and on the results of a tiny run."""

import json

import pytest
from pytest_benchmark.utils import safe_dumps

from tests.benchmarks import names
from tests.benchmarks.report import page

TIMES = {names.OURS: 0.010, "naive": 0.900, "real compiled": 0.040, "real oneDNN": 0.026}


def record(contender, group="nine"):
    return {"group": group, "case": "pair", "contender": contender, "timed": names.BOTH, "sizes": {"B": 2}}


@pytest.fixture
def report(tmp_path):
    def run(times=TIMES, left_out=(), target=tmp_path / "page.md", group="nine", **setup):
        defaults = {"device": "cpu", "gpu": None, "threads": 2, "simd": "AVX2", "backend": "native", "versions": {}}
        data = {
            "setup": defaults | dict.fromkeys(("huge_pages", "static_sweeps", "tiny"), False) | setup,
            "machine_info": {"cpu": {"brand_raw": "Some CPU"}, "python_version": "3"},
            "benchmarks": [
                {"extra_info": record(name, group), "stats": {"median": time}} for name, time in times.items()
            ],
            "left_out": left_out,
        }
        (tmp_path / "results.json").write_text(json.dumps(data))
        page.write([tmp_path / "results.json"], target, full=True)
        return target.read_text(encoding="utf-8")

    return run


def test_ratio_is_to_the_fastest_rival(report):
    text = report(left_out=[record("packed") | {"left_out": "memory", "needed": 3 * 2**30}])
    assert "| pair | B2 | 10.0 | 26.0 (real oneDNN) | 2.60× | –/– | 4.00× |" in text
    assert "needs 3.00 GiB" in text
    assert "| Geometric mean of the nine, against all rivals | 2.00× | – | not measured |" in text


def test_the_old_spelling_is_no_rival(report):
    text = report({names.OURS: 0.010, names.OLD: 0.020, "every slot": 0.060, "naive": 0.900}, group="batches")
    assert "| 10.0 | 60.0 (every slot) | 6.00× |" in text
    assert "| pair | 3.00× | 900 | 90× |" in text
    assert 'against "every slot" | 2.50× | 3.00× | yes |' in text


def test_no_ratio_where_a_rival_was_cut_off(report):
    assert "2.60×" not in report(left_out=[record("packed") | {"left_out": "time"}])


def test_prose_and_the_other_device_survive(report, tmp_path):
    report()
    (tmp_path / "page.md").write_text(f"Before.\n{report(device='cuda', gpu='Some GPU')}After.\n", encoding="utf-8")
    text = report(TIMES | {names.OURS: 0.005})
    assert text.startswith("Before.") and text.endswith("After.\n")
    cpu, gpu = text.split("### GPU")
    assert "5.20×" in cpu and "2.60×" not in cpu
    assert "Some GPU" in gpu and "2.60×" in gpu


def test_tiny_results_stay_out_of_the_manual(report):
    with pytest.raises(ValueError, match="--tiny"):
        report(tiny=True, target=page.PAGE)


def test_report_of_this_run(pytestconfig, tmp_path):
    session, hook = pytestconfig._benchmarksession, pytestconfig.hook
    timed = [benchmark for benchmark in session.benchmarks if benchmark]
    if not (pytestconfig.option.tiny and timed):
        pytest.skip("needs the results of --tiny")
    data = hook.pytest_benchmark_generate_json(
        config=pytestconfig,
        benchmarks=timed,
        include_data=False,
        machine_info=session.get_machine_info(),
        commit_info={},
    )
    hook.pytest_benchmark_update_json(config=pytestconfig, benchmarks=timed, output_json=data)
    (tmp_path / "results.json").write_text(safe_dumps(data))
    page.main([str(tmp_path / "results.json"), "--page", str(tmp_path / "page.md"), "--full"])
    text = (tmp_path / "page.md").read_text(encoding="utf-8")
    cases = {b.extra_info["case"] for b in timed if b.extra_info["contender"] == names.OURS} - {"copy", "classifier"}
    assert [case for case in cases if case not in text] == []
