"""An error quotes only the start of a huge value."""

import pytest

from treadle import LLM, RequestError
from treadle.testing import Scripted
from treadle_types.load_options import LOAD_OPTIONS
from treadle_types.options import SAMPLING_OPTIONS

NESTED = [[[["word " * 20] * 7] * 7] * 7] * 7
TEXT = "x" * 100_000


@pytest.mark.parametrize("name", SAMPLING_OPTIONS)
def test_a_sampling_option(name):
    with pytest.raises(RequestError, match=name) as raised:
        LLM(Scripted([])).chat("Hello", **{name: NESTED})
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize("value", [NESTED, TEXT], ids=type)
def test_a_size(value):
    with pytest.raises(RequestError, match="kv_cache_size") as raised:
        LOAD_OPTIONS["kv_cache_size"].check(value)
    assert len(str(raised.value)) < 400


def test_a_locale():
    with pytest.raises(RequestError, match="locale") as raised:
        LLM(Scripted([])).extract("Total 5", schema={"properties": {"total": {"type": "number"}}}, locale=TEXT)
    assert len(str(raised.value)) < 400
