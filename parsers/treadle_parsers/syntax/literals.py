"""Reads a JSON, Python or Gemma literal as it arrives, and passes it on as JSON text."""

import json
import math
import re
import unicodedata
from dataclasses import dataclass

from treadle_parsers.syntax.scanner import Malformed, Reader, Scanner, Sink, template_set

MAX_DEPTH = 100
MAX_SCALAR_LENGTH = 400  # characters of a number

_encode_json = json.JSONEncoder(ensure_ascii=False).encode  # json.dumps would build an encoder for each call
_SCALAR = re.compile(r"[\w.+-]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_FLOAT = re.compile(r"[+-]?(?:(?:[0-9_]+\.[0-9_]*|\.[0-9_]+)(?:[eE][+-]?[0-9]+)?|[0-9_]+[eE][+-]?[0-9]+)")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BARE_KEY = re.compile(r"[^:,{}\[\]<]*")
_CHARACTER_NAME = re.compile(r"[A-Za-z0-9 -]*")
_ORDINARY = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_HEX = re.compile(r"[0-9a-fA-F]+")
_OCTAL = re.compile(r"[0-7]{1,3}")
_JSON_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_PYTHON_ESCAPES = {**_JSON_ESCAPES, "'": "'", "a": "\a", "v": "\v", "\n": ""}


@dataclass(frozen=True, slots=True)
class Dialect:
    """The syntax that a literal may use beyond JSON."""

    python: bool = False  # also Python's quotes, escapes, tuples, constants and trailing commas
    quote: str = ""  # a marker around unescaped strings; keys are then bare


JSON = Dialect()
PYTHON = Dialect(python=True)


def json_escape(text: str) -> str:
    """Text as the inside of a JSON string."""
    return _encode_json(text)[1:-1]


def scalar(word: str, *, python: bool) -> str | None:
    """A number or constant as JSON text, or None if the word is neither."""
    if len(word) > MAX_SCALAR_LENGTH or not word.isascii():
        return None
    if _JSON_SCALAR.fullmatch(word):
        return word if word in _CONSTANTS or math.isfinite(float(word)) else None
    if not python:
        return None
    try:
        number = float(word) if _PYTHON_FLOAT.fullmatch(word) else int(word, 0)
        return json.dumps(number, allow_nan=False)
    except ValueError:
        return _CONSTANTS.get(word.lower())


def convert(text: str, dialect: Dialect) -> str | None:
    """Text that is one whole literal as JSON text, or None."""
    source, parts = Scanner(text, ended=True), list[str]()
    try:
        next(read_value(source, parts.append, dialect), None)
    except Malformed:
        return None
    return None if source.text[source.at :].strip() else "".join(parts)


def read_value(source: Scanner, out: Sink, dialect: Dialect, depth: int = 0) -> Reader[None]:
    """Reads one value and streams it to `out` as JSON text. Raises `Malformed`."""
    first = yield from source.after_space()
    if first == "{" or first == "[" or (first == "(" and dialect.python):
        if depth >= MAX_DEPTH:
            raise Malformed
        source.at += 1
        yield from _read_members(source, out, dialect, {"{": "}", "[": "]", "(": ")"}[first], depth + 1)
    elif first == '"' or (first == "'" and dialect.python):
        yield from _read_string(source, out, dialect, raw=False)
    elif dialect.quote and (yield from source.take(dialect.quote)):
        yield from _read_marked_string(source, out, dialect.quote)
    else:
        word = yield from source.run(_SCALAR)
        if dialect.python and word in ("r", "u") and (yield from source.peek()) in _ORDINARY:
            yield from _read_string(source, out, dialect, raw=word == "r")
        elif (value := scalar(word, python=dialect.python)) is not None:
            out(value)
        else:
            raise Malformed


def read_key(source: Scanner, dialect: Dialect) -> Reader[str]:
    """An object's key and its colon."""
    first = yield from source.after_space()
    if dialect.quote and first not in ('"', "'", dialect.quote[0]):
        key = (yield from source.run(_BARE_KEY)).strip()
        if not key:
            raise Malformed
    elif first == '"' or (dialect.python and first not in "{[("):
        parts: list[str] = []
        yield from read_value(source, parts.append, dialect)
        text = "".join(parts)
        key = json.loads(text) if text.startswith('"') else text
    else:
        raise Malformed
    yield from source.expect(":")
    return key


def next_member(source: Scanner, closer: str, *, first: bool, trailing_comma: bool) -> Reader[bool]:
    """Moves past a comma or the closing bracket, and returns whether another member follows."""
    char = yield from source.after_space()
    if not first and char != closer:
        if char != ",":
            raise Malformed
        source.at += 1
        if not trailing_comma:
            return True
        char = yield from source.after_space()
    if char == closer:
        source.at += 1
    return char != closer


def _read_members(source: Scanner, out: Sink, dialect: Dialect, closer: str, depth: int) -> Reader[None]:
    out("{" if closer == "}" else "[")
    comma = ""
    while (yield from next_member(source, closer, first=not comma, trailing_comma=dialect.python)):
        out(comma)
        if closer == "}":
            key = yield from read_key(source, dialect)
            out(f'"{json_escape(key)}": ')
        yield from read_value(source, out, dialect, depth)
        comma = ", "
    out("}" if closer == "}" else "]")


def _read_marked_string(source: Scanner, out: Sink, quote: str) -> Reader[None]:
    """Unescaped text, which a quote marker ends only where the list or object goes on after it."""
    has_quote, last = False, ""

    def write(text: str) -> None:
        nonlocal last
        last = text.rstrip()[-1:] or last
        out(json_escape(text))

    out('"')
    while (yield from source.until(template_set(quote), write)):
        space = yield from source.space()
        if (yield from source.peek()) in ("", ",", ":", "]", "}"):
            out('"')
            return
        if has_quote and last == ":":  # two members with no comma between them, which must not pass for one
            break
        has_quote = True
        write(quote + space)
    raise Malformed


def _read_string(source: Scanner, out: Sink, dialect: Dialect, *, raw: bool) -> Reader[None]:
    quote = source.text[source.at]
    out('"')
    closer = quote * 3 if dialect.python and (yield from source.take(quote * 3)) else quote
    source.at += closer == quote
    while True:
        yield from source.run(_ORDINARY[quote], lambda text: out(json_escape(text)))
        if (yield from source.take("\\")):
            letter = yield from source.peek()
            source.at += len(letter)
            out(json_escape("\\" + letter) if raw else (yield from _read_escape(source, letter, dialect)))
        elif (yield from source.take(closer)):
            out('"')
            return
        elif (yield from source.take(quote)):
            out(json_escape(quote))
        else:
            raise Malformed


def _read_escape(source: Scanner, letter: str, dialect: Dialect) -> Reader[str]:
    """The JSON text for the escape that starts with this letter."""
    simple = _PYTHON_ESCAPES if dialect.python else _JSON_ESCAPES
    if letter in simple:
        return json_escape(simple[letter])
    if not letter or (letter != "u" and not dialect.python):
        raise Malformed
    if width := {"x": 2, "u": 4, "U": 8}.get(letter):
        digits = yield from source.peek(width)
        if len(digits) < width or not _HEX.fullmatch(digits) or int(digits, 16) > 0x10FFFF:
            raise Malformed
        source.at += width
        code = int(digits, 16)
        return f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else json_escape(chr(code))  # halves pair up when loaded
    if letter in "01234567":
        octal = _OCTAL.findall(letter + (yield from source.peek(2)))[0]
        source.at += len(octal) - 1
        return json_escape(chr(int(octal, 8)))
    if letter == "N" and (yield from source.take("{")):
        name = yield from source.run(_CHARACTER_NAME)
        yield from source.expect("}")
        try:
            return json_escape(unicodedata.lookup(name))
        except KeyError:
            raise Malformed from None
    return json_escape("\\" + letter)
