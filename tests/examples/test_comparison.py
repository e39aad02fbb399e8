"""benchmarks/compare.py and chart.py, on made-up figures and stand-in programs."""

import importlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("comparison.results")


@pytest.fixture
def programs(results):
    return importlib.import_module("comparison.programs")


NEAR_LIMIT = {"limit": "read", "share": 0.9, "target_share": 0.9}


@pytest.mark.parametrize(
    ("unit", "figures", "details", "ratio", "verdict"),
    [
        ("tokens/s", {"Treadle": 30, "slow": 10, "fast": 20}, {}, 1.5, "met"),
        ("tokens/s", {"Treadle": 30, "slow": 10, "fast": 25}, {}, 1.2, "MISSED"),
        ("s", {"Treadle": 2, "slow": 8, "fast": 4}, {}, 2, "met"),
        ("MB", {"Treadle": 400, "peer": 200}, {}, 0.5, "MISSED"),
        ("tokens/s", {"Treadle": 30, "peer": 25}, NEAR_LIMIT, 1.2, "met"),
        ("tokens/s", {"Treadle": 30, "peer": 25}, NEAR_LIMIT | {"share": 0.89}, 1.2, "MISSED"),
        ("tokens/s", {"Treadle": 30, "peer": 25}, NEAR_LIMIT | {"share": 1.11}, 1.2, "MISSED"),
        ("documents/min", {"Treadle": 30, "peer": 3}, {"broken_condition": "fewer fields right"}, 10, "MISSED"),
        ("tokens/s", {"Treadle": 30}, {}, None, "not measured"),
        ("tokens/s", {"peer": 30}, {}, None, "not measured"),
    ],
)
def test_a_result_is_judged_against_the_best_peer(results, unit, figures, details, ratio, verdict):
    result = results.Result("work", unit, figures, 1.5, **details)
    assert (result.ratio, result.verdict) == (ratio, verdict)


def test_a_program_that_fails_is_named_with_its_reason_and_the_others_go_on(programs):
    def speed(code, timeout=None):
        return {"decode": float(programs.run([sys.executable, "-c", code], timeout)[0])}

    trial = programs.Trial()
    trial.measure("broken", speed, "raise ImportError('no a|b')")
    trial.measure("stuck", speed, "import signal; signal.pause()", 0.2)
    trial.measure("Treadle", speed, "print(30)")
    trial.measure("sound", speed, "print(20)")
    assert trial.result("decode", "Decode", "tokens/s", 1.3).line() == (
        "| Decode |  | tokens/s | 30 | sound 20 | 1.50× | 1.3× | met | "
        r"broken did not run: status 1: ImportError: no a\|b; stuck did not run: stopped after 0.2 s |"
    )


def test_the_table_and_the_chart_come_from_the_latest_saved_results(results, tmp_path):
    saved = tmp_path / "results.jsonl"
    for work, ours in (("A & B", 10), ("C", 15), ("A & B", 40)):
        results.append(saved, results.Result(work, "tokens/s", {"Treadle": ours, "peer": 10}, 2, isa="avx2"))
    results.append(saved, results.Result("D", "s", {"Treadle": 1}, 2, {"peer": "it is absent"}, isa="avx2"))

    def output(script, *arguments):
        return subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], text=True)

    assert output("compare.py", "--show", saved).splitlines()[2:] == [
        "| A & B | avx2 | tokens/s | 40 | peer 10 | 4.00× | 2× | met |  |",
        "| C | avx2 | tokens/s | 15 | peer 10 | 1.50× | 2× | MISSED |  |",
        "| D | avx2 | s | 1 |  |  | 2× | not measured | peer did not run: it is absent |",
    ]
    texts = [element.text for element in ElementTree.fromstring(output("chart.py", saved)).findall("{*}text")]
    assert texts[2:] == ["A & B", "4.00× peer", "C", "1.50× peer", "D", "not measured"]
