"""Pieces that several formats share."""

from treadle_parsers.encodings.tags import Tags
from treadle_parsers.spec import Calls

THINK = ("<think>\n{text}\n</think>\n\n",)
TIGHT_THINK = ("<think>{text}</think>",)
NEW_LINE = ("{text}", "{text}\n{calls}", "{calls}")
NEW_PARAGRAPH = ("{text}", "{text}\n\n{calls}", "(?\n\n?){calls}")
TEXT_OR_CALLS = ("{text}", "{calls}")


def invokes(block: str, space: str = "", framed: bool = False) -> Calls:
    """`<invoke>` elements that hold `<parameter>`s, both in the namespace `space`."""
    tags = Tags(f'<{space}parameter name="{{key}}">{{value}}</{space}parameter>\n', framed=framed)
    return Calls(f'<{space}invoke name="{{name}}">\n{{arguments}}</{space}invoke>\n', tags, block=block)
