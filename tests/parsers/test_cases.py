import json
import random

import pytest

from tests.parsers.helpers import CASES, NAMES, exact, random_pieces, stream
from treadle_parsers import parse


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_parses_whole_by_character_and_in_random_pieces(case):
    options = {"tools": case["tools"], "starts_in_reasoning": case["starts_in_reasoning"]}
    whole = parse(case["format"], case["output"], **options)
    assert whole.reasoning.strip() == (case["reasoning"] or "").strip()
    assert whole.content.strip() == (case["content"] or "").strip()
    assert exact(whole.tool_calls) == [
        (c["name"], json.dumps(c["arguments"], sort_keys=True)) for c in case["tool_calls"]
    ]
    assert not whole.malformed
    assert stream(case["format"], case["output"], **options) == whole
    rng = random.Random(case["id"])
    for _ in range(5):
        assert stream(case["format"], random_pieces(case["output"], rng), **options) == whole


def test_the_cases_cover_every_format():
    assert len(CASES) == 345
    assert sorted({case["format"] for case in CASES}) == sorted(NAMES)
