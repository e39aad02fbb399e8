import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import LLM, ToolCall
from treadle.testing import Scripted

pytest.importorskip("mcp")

PROGRAM = Path(__file__).parents[2] / "examples" / "agent.py"


def test_the_database_and_the_mcp_server_answer_a_scripted_model(capsys):
    report = {"customer": "Yusuf", "units_ordered": 12, "units_in_stock": 9, "enough_stock": False}
    calls = [ToolCall("find_order", {"order_number": 1042}), ToolCall("count_stock", {"product_code": "LAMP-7"})]
    assert runpy.run_path(str(PROGRAM))["check_order"](LLM(Scripted([*calls, report])), 1042).model_dump() == report
    printed = capsys.readouterr().out
    assert '"product_code": "LAMP-7", "units_ordered": 12' in printed and '"units_in_stock":9' in printed.replace(
        " ", ""
    )


@pytest.mark.slow
def test_the_default_model_does_the_task():
    printed = subprocess.run([sys.executable, PROGRAM], check=True, capture_output=True, text=True).stdout
    assert printed.splitlines()[-1] == "customer='Yusuf' units_ordered=12 units_in_stock=9 enough_stock=False"
