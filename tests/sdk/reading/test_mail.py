"""Mail in MIME and in Outlook's format."""

import compressed_rtf
import pytest

import treadle
from tests.multimodal.containers import compound_file, message, msg_storage
from tests.multimodal.samples import pdf, photo, saved
from tests.sdk.reading.documents import CountingReader, printed
from tests.sdk.reading.test_any_file import places, read

HEADERS = "From: Ann <ann@example.com>\nSubject: Invoice\n\n"
TABLE = "<style>td {color: red}</style><table><tr><td>Bolts</td><td>20.00</td></tr></table>"


@pytest.mark.parametrize(("html", "shown"), [(TABLE, "Bolts | 20.00"), ("<p> </p>", "Plain text")])
def test_one_form_of_the_body_is_read(html, shown):
    (mail := message("Plain text")).add_alternative(html, subtype="html")
    assert read(mail.as_bytes()).text == HEADERS + shown


def test_a_body_may_be_only_html():
    assert read(message(TABLE, subtype="html").as_bytes()).text == HEADERS + "Bolts | 20.00"


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [
        ("iso-8859-1", "cp1252", "Größe 12 €"),
        ("koi8-r", "koi8-r", "Итого к оплате"),
        ("iso-2022-jp", "iso-2022-jp", "請求書"),
        ("us-ascii", "utf-8", "Größe"),
        ("unknown-8bit", "cp1251", "Итого к оплате"),
    ],
)
def test_a_body_is_read_in_any_charset_even_under_a_wrong_label(label, encoding, text):
    headers = (
        f"From: =?utf-8?q?J=C3=B6rg?=\r\n <j@example.com>\r\nSubject: März\r\nContent-Type: text/plain; charset={label}"
    )
    data = headers.encode() + b"\r\n\r\n" + text.encode(encoding)
    assert read(data).text == f"From: Jörg <j@example.com>\nSubject: März\n\n{text}"


def test_attachments_keep_their_names_and_charsets_through_a_forwarded_mail():
    inner = message(files=[("../März.pdf", pdf("A-1"))])
    inner.add_attachment("Größe", charset="cp850", filename="size.txt")
    (outer := message("Forwarded")).add_attachment(inner)
    assert places(read(outer.as_bytes())) == [
        (None, 1, HEADERS + "Forwarded"),
        ("attachment.eml", 1, HEADERS + "See attached."),
        ("attachment.eml/.._März.pdf", 1, "A-1"),
        ("attachment.eml/size.txt", 1, "Größe\n"),
    ]


def test_pictures_in_the_body_and_attached_ones_go_to_the_reader_and_icons_do_not(monkeypatch):
    mail = message('<p>Hello</p><img src="cid:a"><img src="cid:b">', subtype="html")
    mail.add_related(saved(printed("logo")), "image", "png", cid="<a>", disposition="inline")
    mail.add_related(saved(photo(16, 16)), "image", "png", cid="<b>", disposition="inline")
    mail.add_attachment(saved(printed("scan")), "image", "png", filename="scan.png")
    assert len(read(mail.as_bytes()).notices) == 2
    CountingReader(monkeypatch)
    assert places(treadle.read(mail.as_bytes())) == [(None, 1, HEADERS + "Hello\n\npage1"), ("scan.png", 1, "page2")]


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b" \r\n"])
def test_any_line_ending_gives_the_same_mail(ending):
    data = message(files=[("a.pdf", pdf("A-1"))]).as_bytes()
    assert read(b"\xef\xbb\xbf" + data.replace(b"\n", ending).replace(b"\n \r", b"\n\r")).text == read(data).text


def test_a_mail_that_was_saved_as_utf_16_is_read():
    assert read(message().as_string().encode("utf-16")).text == HEADERS + "See attached."


def test_a_truncated_mail_gives_what_it_has_with_a_notice():
    contents = read(message(files=[("a.pdf", pdf("A-1"))]).as_bytes()[:-300])
    assert contents.text == HEADERS + "See attached." and "truncated mail" in contents.notices[0]


def test_typed_text_that_looks_like_headers_loses_nothing():
    text = "From: Mill Ltd\nTo: Ann\nInvoice: A-17\nReceived: 3 May\n\nThanks"
    assert read(text.encode()).text == text


def test_each_mail_of_a_mailbox_is_read():
    mailbox = b"".join(b"From ann Fri Mar  8 10:00:00 2024\n" + message(text).as_bytes() + b"\n" for text in "AB")
    assert places(read(mailbox)) == [("mail 1.eml", 1, HEADERS + "A"), ("mail 2.eml", 1, HEADERS + "B")]


def test_an_outlook_mail_gives_its_headers_body_attachments_and_nested_mail():
    nested = msg_storage({0x0037: bytearray("Счёт".encode("cp1251")), 0x3FFD: 1251, 0x1000: "Inner"}, 24)
    sender = {0x0C1A: "Jörg", 0x0C1F: "/O=EXCHANGE/CN=J", 0x5D01: "j@example.com", 0x0039: 133543656000000000}
    mail = msg_storage(
        sender
        | {0x0037: "März", 0x1000: "Plain", 0x1013: TABLE.replace("20.00", "5 €").encode("cp1252"), 0x3FDE: 1252},
        32,
        recip=[msg_storage({0x3001: "Ann", 0x3003: "ann@example.com", 0x0C15: kind}) for kind in (1, 2)],
        attach=[
            msg_storage({0x3707: "Größe.pdf", 0x3701: pdf("A-1")}),
            msg_storage({0x3001: "Earlier", 0x3701: nested}),
            msg_storage({0x3707: "link.docx"}),
        ],
    )
    contents = read(compound_file(mail))
    assert contents.pages[0].text == (
        "From: Jörg <j@example.com>\nTo: Ann <ann@example.com>\nCc: Ann <ann@example.com>\n"
        "Mail sent: Fri, 08 Mar 2024 10:00:00 +0000\nSubject: März\n\nBolts | 5 €"
    )
    assert places(contents)[1:] == [("Größe.pdf", 1, "A-1"), ("Earlier.msg", 1, "Subject: Счёт\n\nInner")]
    assert contents.notices == ["the given bytes/link.docx is empty"]


def test_an_outlook_mail_may_have_its_body_only_in_rtf():
    rtf = compressed_rtf.compress(rb"{\rtf1\ansi\ansicpg1252 Gr\'f6\'dfe\par {\b Total} 12}")
    assert read(compound_file(msg_storage({0x0037: "A", 0x1009: rtf}, 32))).text == "Subject: A\n\nGröße\nTotal 12"


@pytest.mark.parametrize(
    ("rtf", "shown"),
    [
        (
            rb"\fromhtml1 {\*\htmltag1 <style>p \{color: red\}</style><table><tr><td>}\htmlrtf {\b only RTF\htmlrtf0 "
            rb"Gr\'f6\'dfe\htmlrtf }\htmlrtf0 {\*\htmltag2 </td><td></td><td>&lt;}\htmlrtf <\htmlrtf0 5 \u8364?"
            rb"{\*\mhtmltag3 <p>twice}{\*\htmltag4 </td></tr><tr><td>a<td>b<td>c</table>}One\line Two",
            "Größe | | <5 €\na | b | c\n\nOne\nTwo",
        ),
        (rb"\trowd\cellx900\cellx1800\cellx2700\intbl Bolts\cell\cell 5.00\cell\row", "Bolts | | 5.00"),
        (rb"\fromtext Other", "Plain"),
    ],
    ids=["HTML inside", "a table", "made from the plain text"],
)
def test_an_outlook_mail_keeps_the_tables_that_only_its_rtf_has(rtf, shown):
    rtf = compressed_rtf.compress(rb"{\rtf1\ansi\ansicpg1252" + rtf + b"}")
    for stored, body in (rtf, shown), (rtf[:-9], "Plain"):
        mail = msg_storage({0x0037: "A", 0x1000: "Plain", 0x1009: stored}, 32)
        assert read(compound_file(mail)).text == f"Subject: A\n\n{body}"


def test_a_signed_mail_is_read_as_an_unsigned_one():
    content = message("Pay", [("a.txt", b"A-1")])
    del content["From"], content["Subject"]
    signature = b"Content-Type: application/pgp-signature\n\nsigned"
    signed = b"Content-Type: multipart/signed; boundary=b\n\n--b\n%s\n--b\n%s\n--b--\n" % (bytes(content), signature)
    values = {0x001A: "IPM.Note.SMIME.MultipartSigned", 0x0037: "A", 0x1000: "Pay"}
    outlook = msg_storage(values, 32, attach=[msg_storage({0x370E: "multipart/signed", 0x3701: signed})])
    for data in b"Subject: A\n" + signed, compound_file(outlook):
        contents = read(data)
        assert places(contents) == [(None, 1, "Subject: A\n\nPay"), ("a.txt", 1, "A-1")] and not contents.notices


def test_an_outlook_item_that_is_no_mail_is_named():
    values = {0x001A: "IPM.Appointment", 0x0037: "Audit", 0x0C1A: "Ann", 0x0C1F: "/O=FIRM/CN=ANN@FIRM"}
    contents = read(compound_file(msg_storage(values, 32)))
    assert contents.text == "From: Ann\nSubject: Audit"
    assert '"Audit" is an appointment' in contents.notices[0]
