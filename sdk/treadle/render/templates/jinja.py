"""Runs Jinja chat templates in a sandbox, with the filters and globals that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn, Protocol

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from treadle.render.escaping import ESCAPE_MARK
from treadle_types.errors import ModelError, RequestError


class Template(Protocol):
    """Writes OpenAI-style `messages` and `tools` as a model's text."""

    source: str  # text that holds the template's markers, from which its format is detected
    variables: frozenset[str]  # the names that it reads

    def render(self, context: Mapping[str, Any]) -> str:
        """Raises RequestError for a conversation that it cannot write."""


class JinjaTemplate:
    """A `Template` in Jinja. Raises `ModelError` if the source does not compile."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            tree = _environment.parse(source)
            self.variables = frozenset(name.name for name in tree.find_all(nodes.Name) if name.ctx == "load")
            self._compiled = _environment.from_string(tree, globals=dict(special_tokens))
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ModelError(f"the chat template is not valid Jinja{line}: {one_line(error)}") from error
        self.source = source

    def render(self, context: Mapping[str, Any]) -> str:
        try:
            return self._compiled.render({"tools": None, "documents": None, **context})
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused the conversation: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).replace(ESCAPE_MARK, "").split())[:300] or type(error).__name__


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own text for training, and means nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return text.replace(json.dumps(ESCAPE_MARK)[1:-1], ESCAPE_MARK) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_environment.filters["tojson"] = _tojson
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
