import base64
import io
import os
from urllib.parse import quote_from_bytes

import numpy as np
import pytest

from tests.multimodal.samples import distance, photo, saved, seen
from treadle_multimodal import MediaPolicy, data_url, fetch, load, sources
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Image, Media

PNG = saved(photo())


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    path = tmp_path / "é 1.txt"  # the name says nothing of the type
    path.write_bytes(PNG)
    array = np.asarray(photo())
    with path.open("rb") as file:
        given = [path, str(path), path.as_uri(), file, file, PNG, bytearray(PNG), memoryview(PNG), io.BytesIO(PNG)]
        given += [photo(), array, array / 255, array.astype(float), array.astype(int), array.transpose(2, 0, 1)]
        given += [array.astype(np.uint16) * 257, fetch(path), data_url(fetch(path)), "data:," + quote_from_bytes(PNG)]
        given += ["data:image/jpeg;base64," + base64.encodebytes(PNG).decode()]
        given += ["data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")]
        for source in given:
            assert distance(seen(source), photo()) == 0, type(source)


@pytest.mark.parametrize("size", range(40, 46))
def test_base64_is_the_same_in_slices(monkeypatch, size):
    monkeypatch.setattr(sources, "SLICE", 7)
    digits = base64.encodebytes(data := np.random.default_rng(size).bytes(size * 3 + size % 3))
    for body in (digits.decode(), quote_from_bytes(digits, safe=""), digits.decode().rstrip("=\n")):
        assert fetch("data:;base64," + body).data == data


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, b"some text")
    os.close(writer)
    with os.fdopen(reader, "rb") as file:
        assert load(Media(file)) == "some text"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_become_text(encoding, newline):
    text = "BMW Café 5 €\n東京\ttotal\n"
    data = ("\ufeff" * (encoding == "utf-16-be") + text.replace("\n", newline)).encode(encoding)
    assert load(Media(data)) == text


@pytest.mark.parametrize("start", ["ID3 tags", "GIF89a is old", "P5 is a form", "fLaC"])
def test_text_that_starts_like_another_format_is_text(start):
    assert load(Media(start.encode())) == start


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \n", "is empty"),
        (bytes(range(256)), "neither a picture"),
        (PNG[:20], "damaged or truncated PNG"),
        (b"%PDF-1.4\n1 0 obj", "truncated PDF"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "a PostScript document"),
        (b"PK\x03\x04\x14\x00", "a damaged or truncated zip"),
        (b"RIFF\x24\x00\x00\x00WAVEfmt ", "truncated"),
        (b"ID3\x04\x00\x00", "truncated"),
        (b"\xff\xfb\x90\x00", "truncated"),
        (b"\x00\x00\x00\x20ftypisom\x00\x00", "truncated"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_cause(tmp_path, data, cause):
    (path := tmp_path / "scan.png").write_bytes(data)
    with pytest.raises(MediaError, match=rf"^\S+scan\.png .*{cause}.*\Z"):
        load(Media(path))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("no-such-file.png", "no-such-file.png: No such file"),
        (".", "Is a directory"),
        ("a\0b", "null"),
        ("x" * 5000, "too long"),
        ("s3://bucket/key", "only http"),
        ("data:image/png;base64,!!", "not valid base64"),
        ("data:image/png", "no comma"),
        (None, "not media"),
        (np.zeros(5), "a picture is numbers"),
        (np.zeros((0, 5, 3)), "no pixels"),
        (np.full((5, 5), np.nan), "scale them"),
        (np.full((5, 5), -1.0), "scale them"),
        (b"plain words", "is text, not a picture"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_source(source, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        load(Image(source))
    assert len(str(caught.value)) < 200


def test_an_unknown_detail_is_refused():
    with pytest.raises(RequestError, match="detail"):
        Image(PNG, detail="medium")


def test_files_are_confined_to_the_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "in.txt").write_text("inside")
    (outside := tmp_path / "media-private.txt").write_text("outside")
    (folder / "link.txt").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    policy = MediaPolicy(files=folder)
    for source in (folder / "in.txt", "in.txt", (folder / "in.txt").as_uri()):
        assert load(Media(source), policy) == "inside"
    for source in (outside, outside.as_uri(), "../media-private.txt", "link.txt", "pipe", tmp_path / "absent"):
        with pytest.raises(MediaError, match="not a file under the folder"):
            load(Media(source), policy)
    with pytest.raises(MediaError, match="local files are not allowed"):
        load(Media(folder / "in.txt"), MediaPolicy(files=False))


def test_the_size_limit_holds_for_every_source(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for source in (path, PNG, io.BytesIO(PNG), data_url(fetch(PNG))):
        with pytest.raises(MediaError, match="limit of 100 bytes"):
            fetch(source, MediaPolicy(max_bytes=100))
