"""What an OpenDocument file's styles add to its text: what is hidden, raised or negative, and the numbers of lists."""

import re
from functools import cache

from odfdo import Element

from treadle_multimodal.document.office.list_numbers import BULLET, list_number
from treadle_multimodal.document.office.opendocument.elements import attribute, local_name

MAX_STYLE_DEPTH = 20  # styles can be based on each other in a circle
MAX_LIST_DEPTH = 10
MAX_AFFIX_LENGTH = 50
OUTLINE = ""  # the name given here to the list style of headings
FAMILIES = {"p": "paragraph", "h": "paragraph", "section": "section", "table": "table", "page": "drawing-page"}
SIGN = re.compile(r"(?<!\dE)[-\u2212\u2013(－（▲△]")


class OpenDocumentStyles:
    """Looks up styles in the roots of a file's parts. Of two with one family and name, the later root's is used."""

    def __init__(self, *roots: Element) -> None:
        # Indexed here, since odfdo's `get_style` searches the whole file each time.
        self._styles: dict[tuple[str, str], Element] = {}
        self._lists: dict[str, dict[int, Element]] = {}
        number_styles: dict[str, Element] = {}
        for style in (style for root in roots for style in root.get_elements("*/*")):
            if style.tag == "style:style":
                self._styles[attribute(style, "style:family"), attribute(style, "style:name")] = style
            elif style.tag.startswith("number:"):
                number_styles[attribute(style, "style:name")] = style
            elif style.tag in ("text:list-style", "text:outline-style"):
                levels = style.get_elements(f"*[not(@text:level > {MAX_LIST_DEPTH})]")
                name = OUTLINE if style.tag == "text:outline-style" else attribute(style, "style:name")
                self._lists[name] = {int(attribute(level, "text:level", "1")): level for level in levels}
        self._negative_marks = {mark for style in number_styles.values() for mark in _marks(style, number_styles)}
        self._setting = cache(self._find_setting)

    def setting(self, element: Element, name: str) -> str:
        """The value that an element's style has for a property, such as "text:display"."""
        style_name = attribute(element, f"{element.tag.partition(':')[0]}:style-name")
        return style_name and self._setting(FAMILIES.get(local_name(element), "text"), style_name, name)

    def is_hidden(self, text: Element) -> bool:
        display = attribute(text, "text:display") or self.setting(text, "text:display")
        return display == "none" or attribute(text, "text:is-hidden") == "true"

    def is_raised(self, text: Element) -> bool:
        position = self.setting(text, "style:text-position")
        return bool(position) and not position.startswith(("0", "-", "sub"))

    def lacks_sign(self, cell: Element, text: str) -> bool:
        """Whether a cell's number is negative, and only a colour shows that."""
        if not attribute(cell, "office:value").startswith("-") or SIGN.search(text):
            return False
        return bool(re.search("[1-9]", text)) and not any(mark in text for mark in self._negative_marks)

    def next_label(self, style: str, counts: dict[int, int], depth: int, start: str = "") -> str:
        """Counts an item in `counts`, which has the last number at each depth from 1, and returns its label."""
        levels = self._lists.get(style, {})
        for deeper in [other for other in counts if other > depth]:
            del counts[deeper]
        first = int(attribute(level := levels.get(depth), "text:start-value", "1"))
        counts[depth] = int(start) if start else counts.get(depth, first - 1) + 1
        if level is None or level.tag.endswith(("bullet", "image")):
            return "" if style == OUTLINE or attribute(level, "text:bullet-char").isspace() else BULLET
        if not attribute(level, "style:num-format"):
            return ""
        shown = range(max(depth + 1 - int(attribute(level, "text:display-levels", "1")), 1), depth + 1)
        numbers = (
            list_number(counts.get(level, 1), attribute(levels.get(level), "style:num-format")) for level in shown
        )
        prefix, suffix = (attribute(level, f"style:num-{name}")[:MAX_AFFIX_LENGTH] for name in ("prefix", "suffix"))
        return prefix + ".".join(numbers) + suffix

    def _find_setting(self, family: str, style_name: str, name: str) -> str:
        for _ in range(MAX_STYLE_DEPTH):
            if (style := self._styles.get((family, style_name))) is None:
                break
            if value := next(filter(None, (attribute(holder, name) for holder in (style, *style.children))), ""):
                return value
            style_name = attribute(style, "style:parent-style-name")
        return ""


def _marks(style: Element, number_styles: dict[str, Element]) -> set[str]:
    """The words, such as "DR", that a number style has for negative numbers and not for positive ones."""
    sections = {
        attribute(found, "style:condition"): number_styles.get(attribute(found, "style:apply-style-name"), style)
        for found in style.get_elements("style:map")
    }
    positive = sections.get("value()>=0") or sections.get("value()>0") or style
    return _words(sections.get("value()<0", style)) - _words(positive)


def _words(style: Element) -> set[str]:
    return {word for text in style.get_elements("number:text") for word in text.text.split()}
