"""The review page's routes: who may call them, what they serve, and what they save."""

import io
import json
import zipfile
from email.message import EmailMessage
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import pytest

import treadle
from tests.multimodal.samples import pdf, recording, saved, tone
from tests.sdk.review.jobs import SCHEMA, line, serving, write_lines
from treadle.review.shapes import record_shape

AWKWARD = Path(__file__).parents[2] / "multimodal/awkward"
ONE = {"number": "1", "total": 1}


def states(served):
    return [entry["state"] for entry in served.http.get("job").json()["entries"]]


def test_the_bare_address_leads_to_the_page_only_for_its_owner(tmp_path, monkeypatch):
    with serving(tmp_path, [line("a.txt", ONE)]) as served:
        root = served.url.removesuffix("secret/")
        assert served.http.get(root, follow_redirects=True).url == served.url
        refusals = [served.http.get(root, headers={"Host": "shop.example"})]
        monkeypatch.setattr("os.getuid", lambda: -1)
        refusals.append(served.http.get(root))
        assert [(it.status_code, it.headers.get("location")) for it in refusals] == [(403, None)] * 2


def test_only_the_page_at_its_own_address_is_answered(tmp_path):
    with serving(tmp_path, [line("a.txt", ONE)]) as served:
        page, root = served.http.get(""), served.url.removesuffix("secret/")
        policy = page.headers["content-security-policy"]
        assert page.status_code == 200 and "default-src 'none'" in policy and "unsafe" not in policy
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
        assert served.http.get("", headers=link | {"Host": "localhost:9"}).status_code == 200
        for path in ("job", "secre/job", "sécret/job"):
            refusal = served.http.get(root + path)
            assert refusal.status_code == 403 and "secret" not in refusal.text
        for name, value in (
            ("Host", "shop.example"),
            ("Host", "localhost.shop.example"),
            ("Origin", "http://shop.example"),
            ("Origin", "http://127.0.0.1:9"),
            ("Origin", "null"),
            ("Sec-Fetch-Site", "same-site"),
        ):
            assert served.http.put("records/0", json=ONE, headers={name: value}).status_code == 403
        assert not served.labels


def test_only_the_jobs_files_are_served_and_never_as_markup(tmp_path):
    (tmp_path / "a.html").write_text("<!doctype html><html><body><p>Total 5</p><script>alert(1)</script></body></html>")
    (tmp_path / "b.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>')
    with serving(tmp_path, [line("a.html", ONE), line("b.svg", ONE), line(str(tmp_path), ONE)]) as served:
        for path in ("a.html", "out.jsonl", "__init__.py", "..%2Fapp.py", "records/3", "records/-1", "records/a.html"):
            assert served.http.get(path).status_code == 404
        for index in (0, 1):
            pages = served.http.get(f"records/{index}/pages")
            assert (pages.headers["content-type"], pages.json()[0]["kind"]) == ("application/json", "text")
            for path in ("0/pictures/0", "0/recording", "0/sound", "1/turns"):
                assert served.http.get(f"records/{index}/pages/{path}").status_code == 404
        assert "not a file" in served.http.get("records/2/pages").text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"number": 7, "total": 1}', "/number: 7 is not of type 'string'"),
        (b'{"number": "7"}', "'total' is a required property"),
        (b'{"number": "7", "total": NaN}', "not a finite number"),
        (b'{"number": "7", "total": 12345678901234567.89}', "too many digits"),
        (b'{"number": "7", ', "not JSON"),
        (b'"\xff"', "not text in UTF-8"),
    ],
)
def test_a_bad_correction_is_refused_and_changes_nothing(tmp_path, body, cause):
    with serving(tmp_path, [line("a.txt", ONE)], SCHEMA) as served:
        refusal = served.http.put("records/0", content=body)
        assert refusal.status_code == 422 and cause in refusal.text
        assert (served.labels, served.results) == ([], [line("a.txt", ONE)])


def test_a_label_names_its_part_and_replaces_only_its_own(tmp_path):
    other = {"file": "other.pdf", "data": {"total": 9}, "note": "mine"}
    write_lines(tmp_path / "labels.jsonl", [other])
    parts = [{"attachment": "a.pdf", "pages": "1-2"}, {"attachment": "a.pdf", "pages": "3"}]
    with serving(tmp_path, [line("in/m.eml", ONE, {"": "check"}) | part for part in parts]) as served:
        for index, total in ((0, 2), (1, 3), (0, 4)):
            assert served.http.put(f"records/{index}", json={"total": total}).json()["state"] == "reviewed"
        first, second = ({"file": "in/m.eml", **part} for part in parts)
        assert served.labels == [other, second | {"data": {"total": 3}}, first | {"data": {"total": 4}}]
    with serving(tmp_path) as served:
        assert states(served) == ["reviewed", "reviewed"]


def test_a_label_that_did_not_reach_the_results_is_offered_again(tmp_path):
    write_lines(tmp_path / "labels.jsonl", [{"file": "a.txt", "data": {"total": 5}}, {"file": "b.txt", "data": ONE}])
    lines = [line("a.txt", ONE), line("b.txt", ONE), line("c.txt", ONE)]
    with serving(tmp_path, lines) as served:
        assert states(served) == ["flagged", "reviewed", "unchecked"] and served.results == lines
        assert json.loads(served.http.get("records/0").json()["label"]) == ONE | {"total": 5}

        (tmp_path / "out.jsonl").unlink()
        failure = served.http.put("records/2", json={"total": 6})
        assert failure.status_code == 500 and "it is in labels.jsonl, but not in out.jsonl" in failure.text
        assert states(served)[2] == "flagged"


def test_attachments_and_members_are_named_as_their_sources_are(tmp_path):
    mail, invoice = EmailMessage(), pdf(*(b"BT/F 12 Tf 20 20 Td(Page %d)Tj ET" % number for number in (1, 2)))
    mail["From"], mail["To"], mail["Subject"] = "a@shop.example", "b@shop.example", "Invoice"
    mail.set_content("Total 5")
    mail.add_attachment(invoice, "application", "pdf", filename="a.pdf")
    (tmp_path / "m.eml").write_bytes(bytes(mail))
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("b.pdf", invoice)
    lines = [line("m.eml", ONE), line("m.eml", ONE) | {"attachment": "a.pdf", "pages": "2"}, line("z.zip/b.pdf", ONE)]
    with serving(tmp_path, lines) as served:
        whole, part, member = (served.http.get(f"records/{index}/pages").json() for index in range(3))
        assert served.http.get("records/1/pages/0/pictures/0").headers["content-type"] == "image/jpeg"
    read = [(page.attachment, page.number) for page in treadle.read(tmp_path / "m.eml", reader="none").pages]
    assert [(page["attachment"], page["number"]) for page in whole] == read and "Total 5" in whole[0]["text"]
    assert [page["name"] for page in part + member] == ["a.pdf, page 2", "page 1", "page 2"]


def test_the_password_and_the_encoding_open_documents(tmp_path):
    (tmp_path / "a.txt").write_bytes("Счёт 5".encode("koi8-r"))
    lines = [line(str(AWKWARD / "locked.pdf"), ONE), line("a.txt", ONE)]
    with serving(tmp_path, lines) as served:
        assert "give its password" in served.http.get("records/0/pages").text
    with serving(tmp_path, lines, password="paper", encoding="koi8-r") as served:
        assert served.http.get("records/0/pages/0/pictures/0").status_code == 200
        assert served.http.get("records/1/pages").json()[0]["text"] == "Счёт 5"


def test_a_recording_is_served_from_any_byte(tmp_path):
    (tmp_path / "a.wav").write_bytes(data := recording(tone(1)))
    with serving(tmp_path, [line("a.wav", ONE)]) as served:
        ranges = ("all", "bytes=100-", "bytes=5-9", f"bytes={len(data)}-")
        whole, rest, some, past = (
            served.http.get("records/0/pages/0/recording", headers={"Range": it}) for it in ranges
        )
    assert (whole.content, rest.content, some.content, past.status_code) == (data, data[100:], data[5:10], 416)
    assert some.headers["content-range"] == f"bytes 5-9/{len(data)}"


@pytest.mark.parametrize(("degrees", "format"), [(90, "PNG"), (180, "PDF")])
def test_a_scan_is_turned_as_its_boxes_are(tmp_path, monkeypatch, reader_folder, degrees, format):
    monkeypatch.setenv("TREADLE_READER", str(reader_folder))
    upright = PIL.Image.new("RGB", (480, 240), "white")
    PIL.ImageDraw.Draw(upright).text((30, 30), "Invoice total 480", "black", PIL.ImageFont.load_default(36))
    (tmp_path / "scan").write_bytes(saved(upright.rotate(degrees, expand=True), format))
    with serving(tmp_path, [line("scan", ONE)]) as served:
        turns = served.http.get("records/0/pages/0/turns").json()
        assert served.http.get("records/0/pages").json()[0]["turns"] == turns == 4 - degrees // 90
        shown = PIL.Image.open(io.BytesIO(served.http.get(f"records/0/pages/0/pictures/0?turns={turns}").content))
    left, top, _, bottom = shown.convert("L").point(lambda level: level < 128).getbbox()
    box = treadle.read(tmp_path / "scan").pages[0].words[0].box
    assert [left / shown.width, top / shown.height, bottom / shown.height] == pytest.approx(
        [*box[:2], box[3]], abs=0.06
    )


def test_a_scan_is_still_shown_with_no_reader(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_READER", "none")
    (tmp_path / "a.png").write_bytes(saved(PIL.Image.new("RGB", (4000, 3000))))
    with serving(tmp_path, [line("a.png", ONE)]) as served:
        assert served.http.get("records/0/pages/0/turns").text == "TREADLE_READER is none"
        shown = PIL.Image.open(io.BytesIO(served.http.get("records/0/pages/0/pictures/0").content))
    assert shown.width == pytest.approx(2828, abs=2)


def test_shapes_of_unions_maps_and_recursive_schemas():
    card = {"properties": {"kind": {"const": "card"}, "last": {"type": "string"}}, "required": ["kind", "last"]}
    cash = {"properties": {"kind": {"const": "cash"}}, "required": ["kind"]}
    payment = record_shape({"anyOf": [card, cash, {"type": "null"}]}, [])
    assert (payment["types"], payment["required"]) == (["object", "null"], ["kind"])
    assert dict(payment["properties"])["kind"]["choices"] == ['"card"', '"cash"']
    rates = record_shape({"type": "object", "additionalProperties": {"type": "integer"}}, [])
    assert rates["values"]["types"] == ["number"]
    tree = record_shape({"properties": {"parts": {"items": {"$ref": "#"}}}}, [{"parts": [{"parts": []}]}])
    assert dict(tree["properties"])["parts"]["item"]["types"] == ["object", "null"]
