"""Agent frameworks, unchanged, each finish a tool loop and a structured answer.

They run in the Python that TREADLE_TEST_FRAMEWORKS names, which has frameworks/requirements.txt installed.
"""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.sdk.server.serving import serving
from treadle import ToolCall
from treadle.cores import Job
from treadle.testing import Scripted
from treadle_types.events import ReasoningEvent

PYTHON = os.environ.get("TREADLE_TEST_FRAMEWORKS")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="TREADLE_TEST_FRAMEWORKS is not set")]


class Forecaster(Scripted):
    """Thinks, calls the weather tool, and then gives its result as the answer, in whichever way it was asked to."""

    def submit(self, request):
        self.requests.append(request)
        if request.turns[-1].role != "tool":
            turn = ToolCall("weather", {"city": "Oslo"})
        else:
            answer = {"summary": request.turns[-1].parts[0]}
            turn = answer if request.shape else ToolCall(request.tools[-1]["function"]["name"], answer)
        job, (admitted, *updates) = Job(), Scripted([turn]).submit(request).take()
        for update in (admitted, replace(admitted, events=[ReasoningEvent("Let me see.")]), *updates):
            job.put(update, last=update is updates[-1])
        return job


@pytest.mark.parametrize(("program", "runs"), [("agents_sdk", 4), ("pydantic_ai", 6), ("langchain", 6)])
def test_a_tool_loop_and_a_structured_answer(program, runs):
    with serving(Forecaster([])) as server:
        command = [PYTHON, Path(__file__).with_name("frameworks") / f"with_{program}.py", server.url]
        ran = subprocess.run(command, env={}, capture_output=True, text=True, timeout=300)  # no keys, and no tracing
    assert ran.returncode == 0, ran.stderr
    assert list(map(json.loads, ran.stdout.splitlines())) == [{"summary": "Sleet in Oslo"}] * runs
    assert len(server.core.requests) == 2 * runs
