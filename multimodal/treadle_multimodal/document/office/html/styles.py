"""Works out from a page's own CSS which elements are hidden, and which are blocks, rows or cells."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from treadle_multimodal.document.office.context import ReadContext

PROPERTIES = set("display visibility opacity max-height height overflow flex-direction float white-space".split())
ZERO = re.compile(r"0*\.?0+(?:[a-z]+|%)?")
SCREEN_MEDIA = re.compile(r"(?:^|,)\s*(?:only\s+)?(?:all|screen)\s*(?:,|$)|^\s*$")
MAX_SELECTOR_TESTS = 200_000_000  # selectors times elements
MAX_MATCHES = 5_000_000
INLINE_SPECIFICITY = (1 << 30, 0, 0)

_DISPLAYS = {
    "none": "head script style template title datalist noembed noframes rp rt param source track del",
    "block": "address article aside blockquote body caption center dd details dialog div dl dt fieldset figcaption "
    "figure footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu nav ol p pre section summary ul",
    "inline-block": "button label textarea s strike",
}
DEFAULT_DISPLAY = {tag: display for display, tags in _DISPLAYS.items() for tag in tags.split()}

Declaration = tuple[bool, tuple[int, int, int], str, str]  # importance, specificity, property, value


class StyleSheets:
    """The style sheets inside a page. Linked ones are not fetched, and rules for some screen sizes only are unused."""

    def __init__(self, page: LexborHTMLParser, tag_count: int, context: ReadContext) -> None:
        rules = [
            (selector, declarations)
            for sheet in page.css("style")
            if SCREEN_MEDIA.search(sheet.attributes.get("media") or "")
            for rule in _style_rules(tinycss2.parse_stylesheet(sheet.text(), True, True))
            if (declarations := _declarations(rule.content))
            for selector in _selectors(rule.prelude)
        ]
        self._matched: defaultdict[int, list[Declaration]] = defaultdict(list)
        self._inline_declarations = cache(_declarations)
        if len(rules) * tag_count > MAX_SELECTOR_TESTS:
            raise context.over_limit(f"{MAX_SELECTOR_TESTS:,} for its style rules times its tags")
        matches = 0
        for selector, declarations in rules:
            try:
                nodes = page.css(selector)
            except SelectolaxError:  # a browser also skips a selector that it does not know
                continue
            if (matches := matches + len(nodes)) > MAX_MATCHES:
                raise context.over_limit(f"{MAX_MATCHES:,} uses of style rules")
            ranked = _ranked(declarations, _specificity(selector))
            for node in nodes:
                self._matched[node.mem_id] += ranked

    def of(self, node: LexborNode) -> dict[str, str]:
        """An element's values of `PROPERTIES`.

        Its display is "none" if it is hidden in any way, or "blank" for a hidden row or cell that keeps its place.
        """
        attributes = node.attributes
        is_closed = "hidden" in attributes or (node.tag == "dialog" and "open" not in attributes)
        default = DEFAULT_DISPLAY.get(node.tag or "", "inline")
        style = {"display": "none" if is_closed else default}
        declarations = self._matched.get(node.mem_id, [])
        if inline := attributes.get("style"):
            declarations = declarations + _ranked(self._inline_declarations(inline), INLINE_SPECIFICITY)
        style.update((name, value) for _, _, name, value in sorted(declarations, key=lambda found: found[:2]))
        is_flat = any(ZERO.fullmatch(style.get(name, "")) for name in ("height", "max-height"))
        if (
            default == "none"
            or style.get("visibility") in ("hidden", "collapse")
            or (inline and "opacity" in inline and ZERO.fullmatch(style.get("opacity", "")))
            or (is_flat and style.get("overflow") == "hidden")
        ):
            style["display"] = "blank" if node.tag in ("tr", "td", "th") and style["display"] != "none" else "none"
        if node.tag == "body":  # it is hidden only until a script has run
            style["display"] = "block"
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
    declarations = (
        (found.important, found.lower_name, tinycss2.serialize(found.value).strip().lower())
        for found in tinycss2.parse_blocks_contents(block, True, True)
        if found.type == "declaration" and found.lower_name in (*PROPERTIES, "vertical-align")
    )
    # Rules for other alignments are many, and would only count toward the limits.
    return tuple(found for found in declarations if found[1] in PROPERTIES or found[2] == "super")


def _ranked(declarations: tuple[tuple[bool, str, str], ...], specificity: tuple[int, int, int]) -> list[Declaration]:
    return [(important, specificity, name, value) for important, name, value in declarations]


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
