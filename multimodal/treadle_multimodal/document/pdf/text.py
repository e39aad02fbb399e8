"""Joins a PDF page's glyphs into words, by where they stand and not by the order in which they were drawn."""

import math
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

from treadle_multimodal.document.boxes import Box, BoxIndex, in_fractions, share_inside, union
from treadle_multimodal.document.layout.scripts import RIGHT_TO_LEFT, is_right_to_left, spell_word
from treadle_multimodal.document.page_words import PlacedWord
from treadle_multimodal.document.pdf.glyphs import Glyph

# Distances are in ems.
SPACE = 0.16  # the least gap between words, beyond that between their letters
WIDEST_TRACKING = 0.75  # between the letters of a letter-spaced word
SAME_BASELINE = 0.12
OVERLAP = 0.35  # of two neighbours by kerning. More, and one is printed over the other.
SLANT = math.radians(12)  # from the nearest of the four directions, beyond which text is a stamp or a watermark

COMBINING = "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328"
ACCENTS = dict(zip("`´ˆ^˜~¯˘˙¨˚˝ˇ¸˛", COMBINING, strict=True))
LEADER = re.compile(r"(?:[._·…] ?){3,}[._·…]|[-=—–]{4,}")

T = TypeVar("T")
Size = tuple[float, float]


class TextLayer(NamedTuple):
    """The words that a page draws as text, and where it draws text that cannot be decoded."""

    words: list[PlacedWord]
    slanted: list[PlacedWord]  # whole lines
    noise: list[Box]  # words that are shown, but whose letters are not known
    lost: list[Box]  # words of which the shapes are not known either


def find_words(glyphs: list[Glyph], size: Size) -> TextLayer:
    text, found = TextLayer([], [], [], []), []
    for line in _lines(_with_accents_joined(glyphs, size)):
        if abs(math.remainder(line[0].angle, math.pi / 2)) <= SLANT:
            words = list(_words(line))
            found += words
            if RIGHT_TO_LEFT.search(spelling := "".join(glyph.text for glyph in line)):
                for word in words:
                    _spell(word, is_right_to_left(spelling))
        elif any(glyph.is_noise for glyph in line):
            (text.lost if any(glyph.is_lost for glyph in line) else text.noise).append(_box(line, size))
        elif spelling := " ".join("".join(" " * glyph.follows_gap + glyph.text for glyph in line).split()):
            text.slanted.append(PlacedWord(spelling, _box(line, size)))
    for word in _with_raised_endings_joined(found):
        if len(word) == 1 and unicodedata.category(word[0].text[0]) == "Co":
            continue  # an icon or a bullet
        if any(glyph.is_noise for glyph in word):
            (text.lost if any(glyph.is_lost for glyph in word) else text.noise).append(_box(word, size))
        else:
            spelling = unicodedata.normalize("NFC", "".join(glyph.text for glyph in word))
            text.words.append(PlacedWord(spelling, _box(word, size), round(word[0].angle / (math.pi / 2)) % 4))
    return text._replace(words=_without_repeats(text.words), slanted=_without_repeats(text.slanted))


def _spell(word: list[Glyph], line_is_right_to_left: bool) -> None:
    """Puts the word's letters, in the order of reading, into its first glyph."""
    text = spell_word([glyph.text for glyph in word], line_is_right_to_left)
    for glyph in word:
        glyph.text, text = text, ""


def _box(glyphs: list[Glyph], size: Size) -> Box:
    largest = max(glyphs, key=lambda glyph: glyph.size)
    return in_fractions(union(glyph.box for glyph in (glyphs[0], largest, glyphs[-1])), size)


def _with_accents_joined(glyphs: list[Glyph], size: Size) -> list[Glyph]:
    def is_accent(glyph: Glyph) -> bool:
        return glyph.text in ACCENTS or unicodedata.category(glyph.text[0]) == "Mn"

    if not any(map(is_accent, glyphs)):
        return glyphs
    letters = BoxIndex((in_fractions(g.box, size), g) for g in glyphs if g.text[0].isalpha() and not is_accent(g))
    kept: list[Glyph] = []
    for glyph in glyphs:
        base = None
        if is_accent(glyph):
            x, y = (glyph.ink[0] + glyph.ink[2]) / 2, (glyph.ink[1] + glyph.ink[3]) / 2
            along, reach = x * math.cos(glyph.angle) + y * math.sin(glyph.angle), glyph.size / 2
            near = letters.overlapping(in_fractions((x - reach, y - reach, x + reach, y + reach), size))
            bases = [g for _, g in near if g.start < along < g.end and abs(g.baseline - glyph.baseline) < reach]
            base = min(bases, key=lambda letter: abs(letter.start + letter.end - 2 * along), default=None)
            if not base and glyph.text not in ACCENTS and kept and kept[-1].text != " ":
                base = kept[-1]
        if base:
            base.text = base.text.replace("ı", "i") + ACCENTS.get(glyph.text, glyph.text)
        else:
            kept.append(glyph)
    return kept


def _lines(glyphs: list[Glyph]) -> Iterator[list[Glyph]]:
    """Glyphs that follow each other closely on one baseline. Text that is printed over other text is another line."""
    by_object = defaultdict(list)
    for glyph in glyphs:
        by_object[glyph.source.address].append(glyph)
    by_angle = defaultdict(list)
    for same_object in by_object.values():
        same_object.sort(key=lambda glyph: glyph.start + glyph.end)
        for piece in _cut(same_object, [right.start - left.end > left.size for left, right in pairwise(same_object)]):
            by_angle[round(math.degrees(piece[0].angle)) % 360].append(piece)
    for pieces in by_angle.values():
        pieces.sort(key=lambda piece: piece[0].baseline)
        firsts = [piece[0] for piece in pieces]
        cuts = [b.baseline - a.baseline > SAME_BASELINE * min(a.size, b.size) for a, b in pairwise(firsts)]
        for level in _cut(pieces, cuts):
            lines: list[list[Glyph]] = []
            for piece in sorted(level, key=lambda piece: piece[0].start):
                if line := next((line for line in lines[:-5:-1] if _continues(line[-1], piece[0])), None):
                    line += piece
                else:
                    lines.append(piece)
            yield from lines


def _continues(last: Glyph, glyph: Glyph) -> bool:
    if abs(glyph.baseline - last.baseline) > 2 * SAME_BASELINE * glyph.size:
        return False
    is_slanted = abs(math.remainder(glyph.angle, math.pi / 2)) > SLANT  # its glyphs' boxes are too wide
    overlap = math.inf if is_slanted or " " in (last.text, glyph.text) else OVERLAP * glyph.size
    if glyph.text == last.text != " " and last.end - glyph.start > (last.end - last.start) * 0.2:
        return True  # printed twice, which `_words` takes out
    return -overlap <= glyph.start - last.end <= glyph.size


def _cut(items: list[T], cuts: list[bool]) -> Iterator[list[T]]:
    places = [0, *(index for index, is_cut in enumerate(cuts, 1) if is_cut), len(items)]
    return (items[start:end] for start, end in pairwise(places))


def _words(line: list[Glyph]) -> Iterator[list[Glyph]]:
    leaders = {i for found in LEADER.finditer("".join(g.text[0] for g in line)) for i in range(*found.span())}
    glyphs: list[Glyph] = []
    spaced: list[bool] = []  # whether a space is drawn before each glyph
    follows_space = False
    for index, glyph in enumerate(line):
        if glyph.text == " " or index in leaders:
            has_width = glyph.end - glyph.start > 0.04 * glyph.size
            follows_space |= has_width or _is_in_gap(glyphs[-1:], line[index + 1 : index + 2])
        elif not (glyphs and _is_overprint(glyphs[-1], glyph)):
            glyphs.append(glyph)
            spaced.append(follows_space)
            follows_space = False
    if not glyphs:
        return
    gaps = [(right.start - left.end) / max(left.size, right.size) for left, right in pairwise(glyphs)]
    tracking = _tracking(glyphs, gaps, spaced[1:])
    cuts = [
        _is_word_break(left, right, gap - tracking, is_spaced)
        for (left, right), gap, is_spaced in zip(pairwise(glyphs), gaps, spaced[1:], strict=True)
    ]
    for glyph in glyphs:
        glyph.end += tracking * glyph.size  # or the spaces would look like gaps between cells
    yield from _with_spaced_letters_joined(list(_cut(glyphs, cuts)))


def _is_in_gap(before: list[Glyph], after: list[Glyph]) -> bool:
    """A space of no width may stand for a gap, or only keep two letters from joining."""
    return bool(before and after) and after[0].start - before[0].end > 0.04 * after[0].size


def _is_overprint(last: Glyph, glyph: Glyph) -> bool:
    is_shadow = abs(glyph.baseline - last.baseline) > 0.02 * glyph.size
    reach = (0.8 if is_shadow else 0.4) * (last.end - last.start)
    return glyph.text == last.text and abs(glyph.start - last.start) < reach


def _tracking(glyphs: list[Glyph], gaps: list[float], spaced: list[bool]) -> float:
    """The gap between the letters of a word, if the line is letter-spaced."""
    inside = [gap for gap, is_spaced in zip(gaps, spaced, strict=True) if not is_spaced]
    if len(inside) < 3 or not 0.04 < (usual_gap := sorted(inside)[len(inside) // 4]) <= WIDEST_TRACKING:
        return 0.0
    is_words = 2 * sum(glyph.text[0].isalpha() for glyph in glyphs) >= len(glyphs)
    is_one_number = usual_gap < 0.4 and glyphs[0].source is glyphs[-1].source  # and not a row of one-digit cells
    return usual_gap if is_words or is_one_number else 0.0


def _is_word_break(left: Glyph, right: Glyph, gap: float, is_spaced: bool) -> bool:
    min_gap = -0.1 if left.text[-1] == "f" or right.text[0] in "fj" else 0.04  # in italics, these reach over a space
    if is_spaced or gap > SPACE or (right.follows_gap and gap > min_gap and left.source.angle == left.angle):
        return True
    if gap > 0.1 and RIGHT_TO_LEFT.match(max(left.text, right.text)):
        return True  # these scripts' spaces are narrow
    if left.text.isdigit() and right.text.isdigit() and left.source is not right.source:
        return gap > 0.08 or gap < -0.15 or not 0.8 < left.size / right.size < 1.25  # digits are never kerned
    # With no spaces to go by, a phrase is a word.
    return left.text in "、。：；"


def _with_spaced_letters_joined(words: list[list[Glyph]]) -> Iterator[list[Glyph]]:
    """A heading that was typed as I N V O I C E."""
    for is_letter, group in groupby(words, lambda word: len(word) == 1 and word[0].text.isalpha()):
        run = list(group)
        letters = [word[0] for word in run]
        gaps = [(right.start - left.end) / left.size for left, right in pairwise(letters)]
        is_alphabet = all(ord(right.text[0]) - ord(left.text[0]) == 1 for left, right in pairwise(letters))
        if is_letter and len(run) >= 5 and not is_alphabet and len({letter.source.font for letter in letters}) == 1:
            usual_gap = statistics.median_low(gaps)
            yield from _cut(letters, [gap > usual_gap + SPACE for gap in gaps])
        else:
            yield from run


def _with_raised_endings_joined(words: list[list[Glyph]]) -> list[list[Glyph]]:
    """The raised letters of 1st and 2ème belong to their number, while a footnote's mark or an exponent does not."""
    numbers = {(round(word[-1].end), round(word[-1].baseline)): word for word in words if word[-1].text.isdigit()}
    kept = []
    for word in words:
        first, number = word[0], None
        if 2 <= len(word) <= 3 and all(glyph.text.islower() for glyph in word):
            drops = range(1, min(round(first.size), 20) + 1)
            places = ((round(first.start) + x, round(first.baseline) + y) for y in drops for x in (0, -1, 1))
            number = next((numbers[place] for place in places if place in numbers), None)
        if number and first.size < 0.9 * number[-1].size:
            number += word
        else:
            kept.append(word)
    return kept


def _without_repeats(words: list[PlacedWord]) -> list[PlacedWord]:
    """Text is printed twice, a little apart, to make it bold or to give it a shadow."""
    index: BoxIndex[PlacedWord] = BoxIndex()
    kept = []
    for word in sorted(words, key=lambda word: -len(word.text)):
        near = index.overlapping(word.box)
        if not any(word.text in other.text and share_inside(word.box, box) > 0.45 for box, other in near):
            index.add(word.box, word)
            kept.append(word)
    return kept
