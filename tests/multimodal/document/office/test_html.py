import base64

import pytest

import treadle
from tests.multimodal.document.office.samples import png, shown
from treadle_multimodal.document.office import is_html, read_office
from treadle_types.errors import MediaError

CASES = {
    "no head or script": ("<title>t</title><style>a{}</style><script>x</script><!-- c -->a<template>b</template>", "a"),
    "white space": (
        "<p>a\n  <b>b</b>c&nbsp;&euro;5</p><div>d<br>e</div><pre>f   g\nh</pre>",
        "a bc €5\n\nd\ne\n\nf | g\nh",
    ),
    "hidden in place": (
        '<p hidden>a</p><p style="DISPLAY: none">b</p><p style="max-height:0;overflow:hidden">c</p><del>d</del>e',
        "e",
    ),
    "hidden by a rule": (
        "<style>.x,#y{display:none} p.x{display:block}</style><i class=x>a</i><i id=y>b</i><p class=x>c",
        "c",
    ),
    "hidden on phones only": ("<style>@media (max-width:600px){p{display:none}}</style><p>a", "a"),
    "hidden until a script runs": ('<body style="visibility:hidden">a', "a"),
    "spans": (
        "<table><tr><td rowspan=2>a<td>b<td>c<tr><td><td>d<tr><td colspan=2>Total<td>9</table>",
        "a | b | c\n| | d\nTotal | | 9",
    ),
    "a footer written first": ("<table><tfoot><tr><td>Total<td>9<tbody><tr><td>a<td>9</table>", "a | 9\nTotal | 9"),
    "a mail's layout": (
        "<table><tr><td>&nbsp;<td><table><tr><td><h1>Receipt</h1>Thanks<tr><td><table><tr><td>Tea<td><td>2<tr><td>Tax"
        "<td>5%<td><table><tr><td>1</table></table><tr><td>Bye</table><td></table>",
        "Receipt\n\nThanks\n\nTea | | 2\nTax | 5% | 1\n\nBye",
    ),
    "rows made with CSS": (
        "<style>.r{display:flex}</style><div class=r><i>Net</i><i>5</i></div><div class=r><b>Tax</b><b>1</b></div>"
        '<div>Total<span style="float:right">6</span></div>',
        "Net | 5\nTax | 1\nTotal | 6",
    ),
    "lists": ("<ol start=3 type=a><li><p>x</p><ul><li>y</ul><li>z</ol>", "c. x\n- y\nd. z"),
    "a form": (
        "Name<input value=Ann><input type=hidden value=h><input type=password value=p><input type=checkbox checked>"
        "<select><option>EUR<option selected>GBP</select><textarea>note</textarea>",
        "Name Ann [x] GBP note",
    ),
    "superscripts": ("4,250<sup>1</sup> on the 1<sup>st</sup>", "4,250 1 on the 1st"),
    "superscripts made with CSS": ('4,250<span style="vertical-align:super">1</span>', "4,250 1"),
    "an invisible cell keeps its place": (
        '<table><tr><td>a<td style="visibility:hidden">x<td>c<tr><td style="opacity:0" colspan=2>x<td hidden>x<td>3',
        "a | | c\n| | 3",
    ),
    "an invisible row keeps its place": (
        '<table><tr><td rowspan=2>a<td>b<tr style="visibility:hidden"><td>x<tr><td>1<td>2',
        "a | b\n1 | 2",
    ),
    "tags that are never closed": ("<font>" * 3000 + "a", "a"),
}


@pytest.mark.parametrize(("page", "expected"), CASES.values(), ids=CASES)
def test_a_page_is_read_as_a_browser_shows_it(page, expected):
    assert shown(read_office(page, "a")) == expected


@pytest.mark.parametrize(
    ("head", "encoding"),
    [
        ('<meta charset="iso-8859-15">', "iso-8859-15"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=macintosh">', "mac-roman"),
        ('<?xml version="1.0" encoding="iso-8859-15"?>', "iso-8859-15"),
        ('<meta charset="iso-8859-1">', "cp1252"),
        *(('<meta charset="iso-8859-15">', encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *((f'<meta charset="{wrong}">', "cp1252") for wrong in ("utf-8", "unknown")),
    ],
)
def test_a_declared_charset_is_used_unless_the_bytes_rule_it_out(head, encoding):
    page = f"{head}<html><p>Total 12,50 € für Müller</p></html>".encode(encoding)
    assert treadle.read(page, reader="none").text == "Total 12,50 € für Müller"


def test_a_given_encoding_overrules_the_declared_one():
    page = '<meta charset="iso-8859-15"><p>5 €</p>'.encode("cp1252")
    assert treadle.read(page, encoding="cp1252", reader="none").text == "5 €"


def test_pictures_in_the_page_are_kept_in_order_and_linked_ones_are_a_notice():
    inside = f'<img src="data:image/png;base64,{base64.b64encode(png()).decode()}">'
    document = read_office(f'<p>a</p>{inside}<img src="logo.png" alt="Acme"><img src="p.gif" width=1 height=1>', "a")
    assert document.sections[0].blocks == ["a", png(), "Acme"]
    assert document.notices == ["a: not read: 1 linked picture"]


@pytest.mark.parametrize(
    ("page", "limit"),
    [
        ("<div>" * 10_001, "10,000 blocks"),
        ("<table><td>" * 300, "200 tables"),
        ("<table><tr>" + "<td colspan=1000 rowspan=0>" * 1100, "1,000,000 cells"),
    ],
    ids=len,
)
def test_a_page_past_a_limit_is_refused(page, limit):
    with pytest.raises(MediaError, match=f"limit of {limit}"):
        read_office(page, "a")


@pytest.mark.parametrize(
    "text",
    ["\ufeff<!DOCTYPE html>a", "<?xml version='1.0'?>\n<!-- saved -->\n<HTML lang=en>", "<table><tr><td>a</table>\n"],
)
def test_pages_and_fragments_are_html(text):
    assert is_html(text)


@pytest.mark.parametrize(
    "text",
    ["Use <html> first", "<?xml version='1.0'?><table></table>", "<Invoice></Invoice>", "<p>Logo</p>\n\n# Title"],
)
def test_other_markup_is_not_html(text):
    assert not is_html(text)
