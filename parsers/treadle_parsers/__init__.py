"""Reasoning and tool-call formats: one incremental parser, and a grammar for each turn, from declarative specs.

`spec` defines a `Format`, and `formats` lists the built-in ones. `reading` parses output in a format, and `turn` builds
its grammar. `encodings` has the ways to write a call's arguments, and `syntax` the pieces under all of them.
"""

from treadle_parsers.detection import detect
from treadle_parsers.encodings.bare_keys import BareKeys
from treadle_parsers.encodings.elements import Elements
from treadle_parsers.encodings.json_objects import JsonCall, JsonObject
from treadle_parsers.encodings.keywords import Keywords
from treadle_parsers.encodings.tags import Tags
from treadle_parsers.reading.parser import Parser, parse
from treadle_parsers.registry import all_formats, get_format
from treadle_parsers.spec import Calls, Format
from treadle_parsers.syntax.output import Result
from treadle_parsers.syntax.template import Segment
from treadle_parsers.turn import turn_grammar

__all__ = [
    "BareKeys",
    "Calls",
    "Elements",
    "Format",
    "JsonCall",
    "JsonObject",
    "Keywords",
    "Parser",
    "Result",
    "Segment",
    "Tags",
    "all_formats",
    "detect",
    "get_format",
    "parse",
    "turn_grammar",
]
