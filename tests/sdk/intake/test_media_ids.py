"""An id stands for content only where none is given."""

import base64

import pytest

from tests.sdk.server.serving import serving
from tests.tiny import tiny_checkpoint
from treadle import Media, MediaError
from treadle.cores import open_core
from treadle.intake import chat_request


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tiny_checkpoint(folder := tmp_path_factory.mktemp("model"), tokenizer=True, num_hidden_layers=1)
    with serving(open_core(folder)) as served:
        yield served


def shown(server, *items):
    text = server.core.tokenizer.decode(server.core.prompt_tokens(chat_request(list(items))))
    return [word for word in ("Apples", "Grapes") if word in text]


def test_other_bytes_under_the_same_id_decide(server):
    assert shown(server, Media(b"Apples", id="a")) == shown(server, Media(None, id="a")) == ["Apples"]
    assert shown(server, Media(b"Grapes", id="a")) == shown(server, Media(None, id="a")) == ["Grapes"]
    assert shown(server, Media(b"Apples", id="a"), Media(b"Grapes", id="a")) == ["Apples", "Grapes"]


def test_a_file_is_read_again_unless_it_has_been_deleted(server, tmp_path):
    path = tmp_path / "fruit.txt"
    for word in ("Apples", "Grapes"):
        path.write_text(word)
        assert shown(server, Media(path, id="b")) == [word]
    path.unlink()
    assert shown(server, Media(path, id="b")) == ["Grapes"]
    for other in (tmp_path / "another.txt", b""):
        with pytest.raises(MediaError):
            shown(server, Media(other, id="b"))


def test_other_bytes_under_the_same_uuid_decide(server):
    for word in ("Apples", "Grapes"):
        part = {"type": "file", "file": {"file_data": base64.b64encode(word.encode()).decode()}, "uuid": "c"}
        tokens = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": [part]}]}).json()
        assert word in server.core.tokenizer.decode(tokens["tokens"])
