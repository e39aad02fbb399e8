"""The ways to call extraction: with examples, on many inputs, and from asyncio."""

import asyncio
import io
import json

import pytest

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import extracted, prompt_of, record_of
from treadle import LLM, AsyncLLM, Media, MediaError, RequestError, SchemaError
from treadle.testing import Scripted

SCHEMA, ANSWER = record_of(total={"type": "number"}), {"total": "12.50"}


def test_examples_are_shown_and_are_no_source(tmp_path):
    (tmp_path / "old.txt").write_text("Sum 77.00")
    (tmp_path / "labels.jsonl").write_text(json.dumps({"file": "old.txt", "data": {"total": 77}}))
    opened = Media(io.BytesIO(pdf("Sum 77.00")))
    for examples in ([("Sum 77.00", {"total": 77})], [(opened, {"total": 77})], tmp_path / "labels.jsonl"):
        model = Scripted([{"total": "77.00"}] * 2)
        replies = list(LLM(model).extract_many(["Total 12.50"] * 2, schema=SCHEMA, examples=examples, prompt="Gross."))
        for request, reply in zip(model.requests, replies, strict=True):
            assert all(text in prompt_of(request) for text in ("Sum 77.00", '{"total": "77.00"}', "Gross."))
            assert "/total" in reply.review


@pytest.mark.parametrize(
    ("document", "options", "error"),
    [
        (" ", {}, RequestError),
        ("x", {"locale": "nowhere"}, RequestError),
        ("x", {"examples": ["one"]}, RequestError),
        ("x", {"examples": "missing.jsonl"}, RequestError),
        ("x", {"schema": None}, RequestError),
        ("x", {"schema": {"type": "thing"}}, SchemaError),
        ("x", {"regex": "a"}, TypeError),
    ],
)
def test_refusals(document, options, error):
    with pytest.raises(error):
        extracted(document, **{"schema": SCHEMA} | options)


def test_a_bad_file_fails_alone_and_a_checkpoint_keeps_the_rest(tmp_path):
    good, bad, copy = (tmp_path / name for name in ("good.pdf", "bad.pdf", "copy.pdf"))
    good.write_bytes(pdf("Total 12.50"))
    copy.write_bytes(good.read_bytes())
    bad.write_bytes(b"%PDF-1.4 torn")

    def run(inputs, script, **options):
        with LLM(Scripted(script)) as llm:
            return list(llm.extract_many(inputs, schema=SCHEMA, checkpoint=tmp_path / "done", **options))

    first, again = run([bad, good, "No sum"], [ANSWER] * 2), run([bad, good, "No sum"], [])
    assert isinstance(first[0], MediaError) and isinstance(again[0], MediaError)
    assert [reply.to_dict(True) for reply in again[1:]] == [reply.to_dict(True) for reply in first[1:]]
    assert again[1].sources == first[1].sources != {} and "/total" in again[2].review
    assert run([copy], [ANSWER])[0].sources["/total"][0].file == str(copy)
    assert run([good], [{"total": "1"}], locale="de-DE")[0].data == {"total": 1}


def test_async():
    async def main():
        async with AsyncLLM(Scripted([ANSWER] * 3)) as llm:
            many = [reply async for reply in llm.extract_many(["Sum 12.50", "Due 12.50"], schema=SCHEMA)]
            return [*many, await llm.extract("Total 12.50", schema=SCHEMA)]

    assert [(reply.parsed, reply.review) for reply in asyncio.run(main())] == [({"total": 12.5}, {})] * 3


@pytest.mark.parametrize(
    ("labels", "cause"),
    [("\n", "has no examples"), ('{"file": "gone.txt", "data": {}}', "gone.txt, which does not exist")],
)
def test_a_labels_file_that_gives_no_example_is_refused(tmp_path, labels, cause):
    path = tmp_path / "labels.jsonl"
    path.write_text(labels)
    with pytest.raises(RequestError, match=cause):
        extracted("Acme", record_of(shop={"type": "string"}), examples=path)
