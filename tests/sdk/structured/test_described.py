"""The grammar of a Python type lets a model write the values that the type holds."""

import json
from datetime import datetime, time
from decimal import Decimal
from enum import IntEnum
from typing import Annotated

import pytest
from pydantic import AwareDatetime, BaseModel, NaiveDatetime, StringConstraints

from treadle import LLM, Grammar
from treadle.testing import Scripted

LOCAL, ZONED = "2024-03-05T14:30:00", "2024-03-05T14:30:00+01:00"


class Size(IntEnum):
    SMALL = 1
    LARGE = 2


class Stock(BaseModel):
    usual: Size
    counts: dict[Size, int]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (datetime, [LOCAL, ZONED], ["2024-02-30T14:30:00"]),
        (NaiveDatetime, [LOCAL], [ZONED]),
        (AwareDatetime, [ZONED], [LOCAL]),
        (time, ["09:00:00", "09:00:00Z"], ["25:00:00"]),
        (Decimal, [1.5, "-12.50", "1E+3"], ["$12", ""]),
        (dict[int, str], [{"-1": "a", "0": "b"}], [{"x": "a"}]),
        (dict[Size, int], [{"1": 3}], [{"3": 3}]),
        (dict[Annotated[str, StringConstraints(pattern="^a")], int], [{"ab": 1}], [{"b": 1}]),
        (Stock, [{"usual": 1, "counts": {"2": 5}}], [{"usual": 1, "counts": {}, "other": 1}]),
    ],
)
def test_the_grammar_and_the_type_agree(annotation, good, bad):
    grammar = Grammar.from_schema(annotation)
    for text in map(json.dumps, good):
        assert grammar.accepts(text)
        assert LLM(Scripted([text])).chat("?", schema=annotation, retries=0).error is None
    assert not any(grammar.accepts(json.dumps(value)) for value in bad)
