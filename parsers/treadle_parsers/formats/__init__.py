"""The built-in formats."""

from dataclasses import replace

from treadle_parsers.formats import json_calls, literal, messages, tagged

# Detection tries them in this order, so a format whose hints other formats' templates also have comes late.
FORMATS = (*messages.FORMATS, *tagged.FORMATS, *literal.FORMATS, *json_calls.FORMATS)

# Names that are not formats of their own.
VARIANTS = (replace(tagged.MINIMAX_M2, name="minimax_m2_append_think", reasoning=(), hints=()),)
