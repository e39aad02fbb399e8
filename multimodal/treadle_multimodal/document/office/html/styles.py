"""Works out from a page's own CSS which elements are hidden, and which are blocks, rows or cells."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

PROPERTIES = {"display", "visibility", "opacity", "max-height", "height", "overflow", "flex-direction", "white-space"}
ZERO = re.compile(r"0*\.?0+(?:[a-z]+|%)?")
SCREEN_MEDIA = re.compile(r"(?:^|,)\s*(?:only\s+)?(?:all|screen)\s*(?:,|$)|^\s*$")
MAX_SELECTOR_TESTS = 200_000_000  # selectors times elements
INLINE_SPECIFICITY = (1 << 30, 0, 0)

_DISPLAYS = {
    "none": "head script style template title datalist noembed noframes rp rt param source track",
    "block": "address article aside blockquote body caption center dd details dialog div dl dt fieldset figcaption "
    "figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu nav ol p pre section summary ul",
    "inline-block": "button label",
}
DEFAULT_DISPLAY = {tag: display for display, tags in _DISPLAYS.items() for tag in tags.split()}

Declaration = tuple[bool, tuple[int, int, int], str, str]  # importance, specificity, property, value


class Styles:
    """The style sheets inside a page. Linked ones are not fetched, and rules for some screen sizes only are unused."""

    def __init__(self, page: LexborHTMLParser) -> None:
        self._rules = [
            (selector, declarations)
            for sheet in page.css("style")
            if SCREEN_MEDIA.search(sheet.attributes.get("media") or "")
            for rule in _style_rules(tinycss2.parse_stylesheet(sheet.text(), True, True))
            if (declarations := _declarations(rule.content))
            for selector in _selectors(rule.prelude)
        ]
        self._matched: defaultdict[int, list[Declaration]] = defaultdict(list)

    @property
    def selector_count(self) -> int:
        return len(self._rules)

    def match(self, page: LexborHTMLParser) -> None:
        """Finds the elements that each rule applies to."""
        for selector, declarations in dict.fromkeys(self._rules):
            specificity = _specificity(selector)
            try:
                nodes = page.css(selector)
            except SelectolaxError:  # a browser also skips a selector that it does not know
                continue
            for node in nodes:
                self._matched[node.mem_id] += [(important, specificity, *rest) for important, *rest in declarations]

    def of(self, node: LexborNode) -> dict[str, str]:
        """An element's values of `PROPERTIES`. Its display is "none" if it is hidden in any way."""
        attributes = node.attributes
        is_closed = "hidden" in attributes or (node.tag == "dialog" and "open" not in attributes)
        default = DEFAULT_DISPLAY.get(node.tag or "", "inline")
        style = {"display": "none" if is_closed else default}
        declarations = self._matched.get(node.mem_id, [])
        if inline := attributes.get("style"):
            declarations = declarations + [(i, INLINE_SPECIFICITY, *rest) for i, *rest in _declarations(inline)]
        style.update((name, value) for _, _, name, value in sorted(declarations, key=lambda found: found[:2]))
        is_flat = any(ZERO.fullmatch(style.get(name, "")) for name in ("height", "max-height"))
        if (
            default == "none"
            or style.get("visibility") in ("hidden", "collapse")
            or (inline and "opacity" in inline and ZERO.fullmatch(style.get("opacity", "")))
            or (is_flat and style.get("overflow") == "hidden")
        ):
            style["display"] = "none"
        return style


def _style_rules(rules: list[Any]) -> Iterator[Any]:
    for rule in rules:
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.content:
            is_screen = rule.lower_at_keyword == "media" and SCREEN_MEDIA.search(tinycss2.serialize(rule.prelude))
            if is_screen or rule.lower_at_keyword == "layer":
                yield from _style_rules(tinycss2.parse_rule_list(rule.content, True, True))


def _declarations(block: Any) -> tuple[tuple[bool, str, str], ...]:
    return tuple(
        (found.important, found.lower_name, tinycss2.serialize(found.value).strip().lower())
        for found in tinycss2.parse_blocks_contents(block, True, True)
        if found.type == "declaration" and found.lower_name in PROPERTIES
    )


def _selectors(prelude: list[Any]) -> list[str]:
    selectors: list[list[Any]] = [[]]
    for token in prelude:
        if token == ",":
            selectors.append([])
        else:
            selectors[-1].append(token)
    texts = [tinycss2.serialize(tokens).strip() for tokens in selectors]
    return [text for text in texts if text and not re.search(r"::|:(?:before|after)\b", text)]


def _specificity(selector: str) -> tuple[int, int, int]:
    tags = re.findall(r"(?:^|[\s>+~])[a-z]", selector, re.IGNORECASE)
    return selector.count("#"), len(re.findall(r"[.\[:]", selector)), len(tags)
