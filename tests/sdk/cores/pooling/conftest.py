import pytest

from tests.sdk.cores.pooling.checkpoints import pooling, save_model, save_modules, write
from treadle import LLM


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    save_model(folder)
    save_modules(folder, pooling(pooling_mode_mean_tokens=True), ("Normalize", None))
    write(folder / "sentence_bert_config.json", {"max_seq_length": 64})
    write(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: ", "document": "passage: "}})
    return folder


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_model(folder, auto="AutoModelForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"})
    return folder


@pytest.fixture(scope="session")
def ranker_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    save_model(folder, auto="AutoModelForSequenceClassification", num_labels=1)
    return folder


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    with LLM(embedder_folder) as llm:
        yield llm
