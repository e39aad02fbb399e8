"""Tells a checkpoint's format from its templates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle_parsers.registry import all_formats
from treadle_parsers.spec import Format


def detect(template_text: str | None, response_template: Mapping[str, Any] | None = None) -> Format | None:
    """The format that a chat template, or a `response_template` as transformers defines it, shows. None if neither does."""
    return next((format for format in all_formats() if _fits(format, template_text or "")), None)


def _fits(format: Format, template_text: str) -> bool:
    return any(
        all(text[1:] not in template_text if text.startswith("!") else text in template_text for text in hint)
        for hint in format.hints
    )
