"""Rewrites an RTF file so that striprtf gives the text that a word processor shows.

On its own, striprtf keeps deleted and hidden text, and drops headers, notes, text boxes, pictures and cells' widths.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from striprtf.striprtf import rtf_to_text

from treadle_multimodal.document.office.blocks import MIN_RAISE, Block, raised
from treadle_multimodal.document.office.context import ReadContext

MAX_CONTROLS = 3_000_000  # control words and groups
MAX_DEPTH = 1000
MAX_MARKUP = 16_000_000  # characters, apart from pictures and embedded objects

# What marks a table in the text. A row ends with its cells' right edges, as in "\x1d2880,5760\n".
CELL_END, ROW_END = "\x1f", "\x1d"
UP, DOWN = "\x1e", "\x1c"  # mark the ends of raised text. One without its partner counts as white space.
RAISED_TEXT = re.compile(f"{UP}([^{UP}{DOWN}]*){DOWN}")

TOKEN = re.compile(r"\\([a-zA-Z]+)(-?\d+)? ?|\\'..|\\.|[{}]|[^\\{}]+", re.DOTALL)
ESCAPED_BYTES = {byte: f"\\'{byte:02x}" for byte in range(128, 256)}
ESCAPED_BYTES |= dict.fromkeys(map(ord, CELL_END + ROW_END + UP + DOWN), "")
CHARACTER_WORDS = set("u tab emdash endash bullet lquote rquote ldblquote rdblquote".split())
MARGINS = [f"{margin}{pages}" for margin in ("header", "footer") for pages in ("", "l", "r", "f")]
# The groups that striprtf would drop, and what goes before and after their text.
KEPT_GROUPS = {
    **dict.fromkeys([*MARGINS, "shptxt", "dptxbxtext"], (r"\par ", r"\par ")),
    **dict.fromkeys(["shp", "shpgrp", "shpinst", "do", "field", "result", "object"], ("", "")),
    "footnote": (" [", "] "),
    "annotation": (" [Comment: ", "] "),
}
DROPPED_GROUPS = ("nonshppict", "shprslt", "objdata", "listpicture", "themedata", "datastore")  # copies, and bulk


def as_text(markup: str) -> str:
    text: str = rtf_to_text(markup, errors="replace")
    text = RAISED_TEXT.sub(lambda found: raised(found[1]), text.replace(DOWN + UP, ""))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # RTF counts in UTF-16


@dataclass
class _Group:
    is_dropped: bool = False
    is_deleted: bool = False
    is_hidden: bool = False
    is_superscript: bool = False
    is_moved_up: bool = False
    is_in_table: bool = False
    is_note: bool = False
    is_list_label: bool = False
    ending: str = ""
    picture: bytearray | None = None  # only in the picture's own group

    @property
    def rise(self) -> int:
        return self.is_superscript + self.is_moved_up


def _rise_mark(before: int, after: int) -> str:
    return UP if after > before else DOWN if after < before else ""


class MarkupRewriter:
    """Rewrites one file, and collects its pictures."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._groups = [_Group()]
        self._edges: list[str] = []
        self._hides_text = False
        self.pictures: list[Block] = []

    def rewrite(self, data: bytes) -> str:
        if data.count(b"\\") + data.count(b"{") > MAX_CONTROLS:
            raise self._context.over_limit(f"{MAX_CONTROLS:,} control words and groups")
        markup = "".join(self._pieces(data.decode("latin-1")))
        if len(markup) > MAX_MARKUP:
            raise self._context.over_limit(f"{MAX_MARKUP:,} characters apart from pictures")
        if self._hides_text:
            self._context.notice("its hidden text was not read")
        return markup

    def _pieces(self, source: str) -> Iterator[str]:
        position, star = 0, ""
        while token := TOKEN.match(source, position):
            text, word, number, position, group = token[0], token[1], token[2], token.end(), self._groups[-1]
            if text == "{":
                if len(self._groups) > MAX_DEPTH:
                    raise self._context.over_limit(f"{MAX_DEPTH:,} groups inside each other")
                self._groups.append(replace(group, ending="", picture=None))
                yield text
            elif text == "}":
                self._groups.pop()
                if group.picture is not None and not (group.is_deleted or group.is_hidden):
                    self.pictures += self._context.picture(bytes(group.picture))
                yield group.ending + _rise_mark(group.rise, self._groups[-1].rise) + text
                if len(self._groups) == 1:
                    return
            elif word == "bin":
                start, position = position, position + max(int(number or 0), 0)
                if group.picture is not None:
                    group.picture += source[start:position].encode("latin-1")
            elif group.picture is not None:
                group.picture += b"" if text[0] == "\\" else bytes.fromhex("".join(text.split()))
            elif text == r"\*":  # the group is dropped unless the next word is known
                star = "" if group.is_dropped else text
            elif not group.is_dropped:
                if word and word not in CHARACTER_WORDS:
                    rise = group.rise
                    yield ("" if word in KEPT_GROUPS else star) + self._control(word, number, group)
                    yield _rise_mark(rise, group.rise)
                else:
                    yield self._shown(f"{text.rstrip()} " if word else text, group)
                star = ""
        raise ValueError("it ends early")

    def _shown(self, text: str, group: _Group) -> str:
        self._hides_text |= group.is_hidden and not text.isspace()
        if group.is_deleted or group.is_hidden:
            return ""
        return " " if group.is_list_label and text == r"\tab " else text.translate(ESCAPED_BYTES)

    def _control(self, word: str, number: str | None, group: _Group) -> str:
        """Applies a control word, and returns what takes its place."""
        if word in KEPT_GROUPS:
            start, end = KEPT_GROUPS[word]
            start, group.ending = (" ", " ") if group.is_in_table and "par" in start else (start, end)
            group.is_note |= "[" in start
            self._context.leave_out("embedded object{s}", word == "object")
            return start
        match word:
            case "pict":
                group.is_dropped, group.picture = True, bytearray()
            case _ if word in DROPPED_GROUPS:
                group.is_dropped = True
            case "listtext":
                group.is_list_label = True
            case "deleted":
                group.is_deleted = number != "0"
            case "v":
                group.is_hidden = number != "0"
            case "super" | "nosupersub":
                group.is_superscript = word == "super"
            case "up" | "dn":
                group.is_moved_up = word == "up" and (number is None or int(number) >= MIN_RAISE)
            case "plain":
                group.is_deleted = group.is_hidden = group.is_superscript = group.is_moved_up = False
            case "intbl" | "pard":
                group.is_in_table = word == "intbl"
            case "par" | "line" | "nestcell" | "nestrow" if group.is_in_table or group.is_note:
                return " "
            case "trowd":
                self._edges = []
            case "cellx":
                self._edges.append(number or "0")
            case "cell":
                return CELL_END
            case "row":
                return rf"{ROW_END}{','.join(self._edges)}\par "
        return f"\\{word}{number or ''} "
