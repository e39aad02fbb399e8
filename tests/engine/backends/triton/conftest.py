import os
from importlib.util import find_spec

import pytest

from treadle_engine.backends.select import choose_platform

collect_ignore_glob = [] if find_spec("triton") else ["test_[!p]*.py", "test_ports.py"]


@pytest.fixture
def interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1, which is set when there is no GPU")


@pytest.fixture
def bfloat16(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.engine.backends.triton.bfloat16 import teach

        teach(monkeypatch)
    elif (card := choose_platform()).backend == "triton" and not card.bfloat16:
        pytest.skip("this card has no bfloat16")
