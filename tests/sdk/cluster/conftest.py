import pytest

from tests.tiny import tiny_checkpoint
from treadle_engine.weights.checkpoint import Checkpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_checkpoint(folder, tokenizer=True, max_position_embeddings=8192)
    return str(folder)


@pytest.fixture(scope="package")
def whisper():
    """Its folder, found while there is still a network."""
    checkpoint = Checkpoint.open("openai/whisper-tiny")
    checkpoint.weight_files()
    return str(checkpoint.folder)
