"""Describing request bodies. Routes read their bodies themselves, under the limits, so FastAPI cannot infer them."""

from collections.abc import Mapping
from typing import Any


def json_body(schema: Mapping[str, Any]) -> dict[str, Any]:
    """For a route's `openapi_extra`. The schema must have no `$ref`."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def form_body(schema: Mapping[str, Any]) -> dict[str, Any]:
    """As `json_body`; a file is `{"type": "string", "format": "binary"}`."""
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}
