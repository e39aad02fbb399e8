"""The Python and curl tabs really run, and ask what the page asks."""

import json

from tests.multimodal.samples import pdf, photo, recording, saved, tone
from tests.sdk.extraction.scripts import prompt_of
from tests.sdk.server.pages.playground.pages import (
    BILL_ANSWER,
    HOSTILE,
    TICKET,
    ask_for_a_record,
    attach,
    output_of,
    run,
    texts,
)


def save(folder, files):
    for name, data in files:
        (folder / name).write_bytes(data)


def test_a_chat(page, model, tmp_path):
    files = {"it's $a.png": saved(photo()), "scan.pdf": b"%PDF-1.4\n", "call.wav": b"RIFF\0\0\0\0WAVEfmt "}
    save(tmp_path, files.items())
    model.answer(*[TICKET] * 3)
    attach(page, *files.items())
    page.fill("#message", HOSTILE)
    page.fill("#schema", page.input_value("#schema").replace('"integer"', '"integer", "maximum": 12345678901234567891'))
    page.click("text=System prompt")
    page.fill("#system", "Be\nbrief.")
    page.click("role=tab[name='Tools']")
    page.fill("#tools", '[{"name": "look", "parameters": {"type": "object", "additionalProperties": false}}]')
    page.fill("#temperature", "0.5")
    page.select_option("#thinking", "off")
    run(page, "Valid")
    assert "billing" in output_of(page, "python", tmp_path)
    whole = json.loads(output_of(page, "curl", tmp_path))
    assert json.loads(whole["choices"][0]["message"]["content"]) == TICKET
    asked = [
        (
            [(turn.role, [p if isinstance(p, str) else p.source.data for p in turn.parts]) for turn in one.turns],
            (one.tools, one.shape.node, one.sampling, one.prompt.thinking),
        )
        for one in model.requests
    ]
    assert asked[0] == asked[1] == asked[2]
    assert asked[0][0][-1][1][:3] == list(files.values())
    assert "12345678901234567891" in model.requests[0].shape.node.schema


def test_an_extraction_from_two_files_of_one_name(page, model, tmp_path):
    contents = [pdf("Acme Ltd", "Left out"), pdf("Total 12.50")]
    model.answer(*[BILL_ANSWER] * 3)
    ask_for_a_record(page, *(("bill.pdf", data) for data in contents))
    page.fill("#message", HOSTILE)
    page.fill("#locale", "en-GB")
    page.locator("summary:text('Options')").first.click()
    page.get_by_label("Pages of bill.pdf").fill("1")
    run(page, "Valid")
    assert texts(page, ".source") == ["Acme Ltd bill.pdf, page 1", "12.50 bill (2).pdf, page 1"]

    page.click("role=tab[name='Python']")
    assert "To save bill (2).pdf" in page.inner_text("#snippet-note")
    save(
        tmp_path,
        zip(page.locator("#files a").evaluate_all("(all) => all.map((a) => a.download)"), contents, strict=True),
    )
    printed = output_of(page, "python", tmp_path)
    assert "'total': 12.5" in printed and "file='bill (2).pdf'" in printed
    assert json.loads(output_of(page, "curl", tmp_path)) == json.loads(page.text_content("#raw"))
    (prompt,) = set(map(prompt_of, model.requests))
    assert HOSTILE in prompt and "Left out" not in prompt


def test_a_bad_recording_fails_alone(page, tmp_path):
    files = [("bad.wav", b"RIFF\0\0\0\0WAVEfmt "), ("a.wav", recording(tone(1))), ("b.wav", recording(tone(2)))]
    save(tmp_path, files)
    page.select_option("#model", "ears")
    attach(page, *files)
    run(page, "Done, 1 of 3 failed")
    assert "bad.wav" in page.text_content(".error") and page.is_hidden("#schema")
    assert texts(page, ".field .text") == ["1 seconds", "2 seconds"]
    for tab in ("python", "curl"):
        bad, first, second = output_of(page, tab, tmp_path).splitlines()
        assert "bad.wav" in bad and "1 seconds" in first and "2 seconds" in second
