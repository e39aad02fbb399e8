import pytest

from treadle import LLM
from treadle.cores import open_core


@pytest.fixture(scope="package")
def core():
    core = open_core("openai/whisper-tiny", quantization="int8")
    yield core
    core.close()


@pytest.fixture(scope="package")
def llm(core):
    return LLM(core)
