"""What an OpenDocument file's styles add to its text: what is hidden or raised, and the numbers of lists."""

from collections.abc import Iterable
from functools import cache

from treadle_multimodal.document.office.list_numbers import BULLET, list_number
from treadle_multimodal.document.office.package import Element, attribute, local_name

MAX_STYLE_DEPTH = 20  # styles can be based on each other in a circle
MAX_LIST_DEPTH = 10
MAX_AFFIX_LENGTH = 50
OUTLINE = ""  # the name given here to the list style of headings


class Styles:
    """Looks up styles in the roots of a file's parts. Of two styles with one name, the later root's is used."""

    def __init__(self, roots: Iterable[Element]) -> None:
        self._styles: dict[str, Element] = {}
        self._lists: dict[str, dict[int, Element]] = {}
        for root in roots:
            for group in root:
                for style in group if local_name(group).endswith("styles") else ():
                    self._add(style)
        self._setting = cache(self._find_setting)

    def setting(self, element: Element, name: str) -> str:
        """The value that an element's style has for a property, such as "display"."""
        return self._setting(attribute(element, "style-name"), name)

    def is_hidden(self, element: Element) -> bool:
        display = attribute(element, "display") or self.setting(element, "display")
        return display in ("none", "false") or attribute(element, "is-hidden") == "true"

    def is_raised(self, element: Element) -> bool:
        position = self.setting(element, "text-position")
        return bool(position) and not position.startswith(("0", "-", "sub"))

    def next_label(self, style: str, counts: dict[int, int], depth: int, start: str = "") -> str:
        """Counts an item in `counts`, which has the last number at each depth from 1, and returns its label."""
        levels = self._lists.get(style, {})
        for deeper in [other for other in counts if other > depth]:
            del counts[deeper]
        first = int(attribute(level := levels.get(depth), "start-value", "1"))
        counts[depth] = int(start) if start else counts.get(depth, first - 1) + 1
        if level is None or local_name(level).endswith(("bullet", "image")):
            return "" if style == OUTLINE or attribute(level, "bullet-char", "-").isspace() else BULLET
        if not attribute(level, "num-format"):
            return ""
        shown = range(max(depth + 1 - int(attribute(level, "display-levels", "1")), 1), depth + 1)
        numbers = ".".join(list_number(counts.get(at, 1), attribute(levels.get(at), "num-format")) for at in shown)
        prefix, suffix = (attribute(level, name)[:MAX_AFFIX_LENGTH] for name in ("num-prefix", "num-suffix"))
        return prefix + numbers + suffix

    def _add(self, style: Element) -> None:
        if (tag := local_name(style)) == "style":
            self._styles[attribute(style, "name")] = style
        elif tag in ("list-style", "outline-style"):
            levels = {int(attribute(level, "level", "1")): level for level in style}
            name = OUTLINE if tag == "outline-style" else attribute(style, "name")
            self._lists[name] = {depth: level for depth, level in levels.items() if depth <= MAX_LIST_DEPTH}

    def _find_setting(self, style_name: str, name: str) -> str:
        for _ in range(MAX_STYLE_DEPTH):
            if (style := self._styles.get(style_name)) is None:
                break
            if value := next(filter(None, (attribute(holder, name) for holder in (style, *style))), ""):
                return value
            style_name = attribute(style, "parent-style-name")
        return ""
