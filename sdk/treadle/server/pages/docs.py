"""The OpenAPI document, and a page made from it that has no script and loads nothing."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from itertools import groupby
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse

router = APIRouter()

ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "object", "required": ["message"]}}}
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
details { border-top: 1px solid #8884; padding: .5rem 0 }
summary { cursor: pointer } summary b { display: inline-block; width: 4.5rem } summary span { opacity: .7 }
td { padding: .15rem 1rem .15rem 0; vertical-align: top } table { margin: .5rem 0 0 1rem }
"""


def specification(app: FastAPI, keyed: bool) -> dict[str, Any]:
    """Build the OpenAPI document, with the guard's errors in place of FastAPI's own."""
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    spec["components"] = {"schemas": {"Error": ERROR}, "securitySchemes": KEYS}
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    for path, _, operation in _operations(spec):
        operation["responses"].pop("422", None)
        operation["responses"]["4XX"] = {"description": "Refused, in the protocol's own shape", "content": error}
        if keyed and path != "/health":
            operation["security"] = [{name: []} for name in KEYS]
    return spec


@router.get("/docs", include_in_schema=False)
async def docs(http: Request) -> HTMLResponse:
    page = f'<!doctype html><meta charset="utf-8"><title>Treadle API</title><style>{STYLE}</style><h1>Treadle API</h1>'
    page += '<p>The same as <a href="openapi.json">openapi.json</a>. The websocket is <code>/v1/realtime</code>.</p>'
    for tag, operations in groupby(sorted(_operations(http.app.openapi()), key=_tag), _tag):
        page += f"<h2>{escape(tag)}</h2>" + "".join(_section(*operation) for operation in operations)
    return HTMLResponse(page, headers={"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"})


def _operations(spec: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    return ((path, method, item) for path, methods in spec["paths"].items() for method, item in methods.items())


def _tag(operation: tuple[str, str, dict[str, Any]]) -> str:
    return str(operation[2].get("tags", ["Other"])[0])


def _section(path: str, method: str, operation: Mapping[str, Any]) -> str:
    rows = [_row(item["name"], item["schema"], item.get("required", False)) for item in operation.get("parameters", ())]
    for content in operation.get("requestBody", {}).get("content", {}).values():
        body = content["schema"]
        rows += [
            _row(name, item, name in body.get("required", ())) for name, item in body.get("properties", {}).items()
        ]
    summary = escape(operation.get("description", "").partition("\n")[0])
    title = f"<b>{method.upper()}</b><code>{escape(path)}</code> <span>{summary}</span>"
    return f"<details><summary>{title}</summary><table>{''.join(rows)}</table></details>"


def _row(name: str, schema: Mapping[str, Any], required: bool) -> str:
    shape = {key: value for key, value in schema.items() if key not in ("title", "description")}
    shown = str(shape["type"]) if shape.keys() == {"type"} else json.dumps(shape) if shape else "any"
    cells = (f"<code>{escape(name)}</code>", "required" * required, escape(f"{shown} {schema.get('description', '')}"))
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
