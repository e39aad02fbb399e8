"""What a Word document's styles and list definitions add to its text."""

import re
from functools import cache

from treadle_multimodal.document.office.blocks import MIN_RAISE
from treadle_multimodal.document.office.list_numbers import BULLET, list_number
from treadle_multimodal.document.office.ooxml.parts import Part, related_elements
from treadle_multimodal.document.office.package import Element, attribute

NUMBER_STYLES = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"}
MAX_STYLE_DEPTH = 20  # styles can be based on each other in a circle
MAX_LABEL_LENGTH = 100


def value(element: Element | None, path: str, default: str = "") -> str:
    """The `val` of the element at a path of tags, such as "pPr/pStyle"."""
    return default if element is None else attribute(element.find(_in_any_namespace(path)), "val", default)


def is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


class WordStyles:
    def __init__(self, document: Part) -> None:
        self._styles = {attribute(style, "styleId"): style for style in related_elements(document, "styles", "style")}
        self.inherited = cache(self._find_inherited)

    def find(self, element: Element, path: str) -> Element | None:
        """A property of a paragraph or a run, such as "rPr/vanish": its own, or else that of its style."""
        if (found := element.find(_in_any_namespace(path))) is not None:
            return found
        return self.inherited(value(element, "pPr/pStyle" if path.startswith("p") else "rPr/rStyle"), path)

    def rise(self, run: Element) -> int:
        """In how many ways a run is raised: as a superscript, and by its position, in half-points or as "3pt"."""
        position = re.fullmatch(r"(\d*\.?\d+)(pt)?", attribute(self.find(run, "rPr/position"), "val"))
        half_points = float(position[1]) * (2 if position[2] else 1) if position else 0
        return (attribute(self.find(run, "rPr/vertAlign"), "val") == "superscript") + (half_points >= MIN_RAISE)

    def _find_inherited(self, name: str, path: str) -> Element | None:
        """A property of a style, or else of the nearest one that it is based on."""
        for _ in range(MAX_STYLE_DEPTH):
            if (style := self._styles.get(name)) is None:
                break
            if (found := style.find(_in_any_namespace(path))) is not None:
                return found
            name = value(style, "basedOn")
        return None


class Numbering:
    """Counts the items of a document's lists, since the file does not store their numbers."""

    def __init__(self, document: Part, styles: WordStyles) -> None:
        self._styles = styles
        self._lists = {attribute(found, "numId"): found for found in related_elements(document, "numbering", "num")}
        definitions = related_elements(document, "numbering", "abstractNum")
        self._definitions = {attribute(found, "abstractNumId"): found for found in definitions}
        self._counts: dict[str, dict[int, int]] = {}  # by definition and level
        self._started: set[tuple[str, int]] = set()
        self._levels = cache(self._find_levels)

    def next_label(self, paragraph: Element) -> str:
        """Counts a paragraph, and returns its number or bullet, if it has one."""
        list_id = attribute(self._styles.find(paragraph, "pPr/numPr/numId"), "val")
        if list_id not in self._lists:
            return ""
        definition, levels, restarts = self._levels(list_id)
        depth = int(attribute(self._styles.find(paragraph, "pPr/numPr/ilvl"), "val", "0"))
        if (level := levels.get(depth)) is None:
            return ""
        counts = self._counts.setdefault(definition, {})
        for deeper in [other for other in counts if other > depth and value(levels.get(other), "lvlRestart") != "0"]:
            del counts[deeper]
        if depth in restarts and (list_id, depth) not in self._started:
            counts[depth] = restarts[depth] - 1
        self._started.add((list_id, depth))
        for outer in levels.keys() & range(min(depth, 9) + 1):
            counts.setdefault(outer, int(value(levels[outer], "start", "0")) - (outer == depth))
        counts[depth] = counts.get(depth, 0) + 1
        if value(level, "numFmt") == "bullet":
            return BULLET

        def number(found: re.Match[str]) -> str:
            shown = int(found[1]) - 1
            style = "decimal" if is_on(level.find("{*}isLgl")) else value(levels.get(shown), "numFmt")
            return "" if style == "none" else list_number(counts.get(shown, 1), NUMBER_STYLES.get(style, "1"))

        return re.sub(r"%(\d)", number, value(level, "lvlText")[:MAX_LABEL_LENGTH])

    def _find_levels(self, list_id: str) -> tuple[str, dict[int, Element], dict[int, int]]:
        """A list's definition, its levels, and the number at which it starts each level again."""
        instance = self._lists[list_id]
        name = value(instance, "abstractNumId")
        if style := value(self._definitions.get(name), "numStyleLink"):
            linked = attribute(self._styles.inherited(style, "pPr/numPr/numId"), "val")
            name = value(self._lists.get(linked), "abstractNumId")
        sources = [source for source in (self._definitions.get(name), instance) if source is not None]
        levels = {int(attribute(level, "ilvl", "0")): level for source in sources for level in source.iter("{*}lvl")}
        restarts = {
            int(attribute(override, "ilvl", "0")): int(start)
            for override in instance.iterfind("{*}lvlOverride")
            if (start := value(override, "startOverride"))
        }
        return name, levels, restarts


@cache
def _in_any_namespace(path: str) -> str:
    return "/".join(f"{{*}}{tag}" for tag in path.split("/"))
