"""The routes, and the guard in front of them."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.core import Core
from treadle.server import chat
from treadle.server.errors import Refusal, json_response, openai_error_response
from treadle.server.intake import read_json
from treadle.server.settings import Settings
from treadle.server.streaming import while_connected

CLIENT_HAS_GONE = 499  # nginx's status for it; nobody reads the response


def create_app(cores: Mapping[str, Core], settings: Settings) -> ASGIApp:
    app = FastAPI(title="Treadle", openapi_url=None)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(Refusal, _refuse)
    started = int(time.time())

    def served(name: Any) -> str:
        if name is None and len(cores) == 1:
            return next(iter(cores))
        if not isinstance(name, str):
            raise Refusal(400, f"model must be one of {', '.join(cores)}", param="model")
        if name not in cores:
            raise Refusal(
                404, f"no model {name!r:.200}; this server has {', '.join(cores)}", "model_not_found", "model"
            )
        return name

    def card(name: str) -> dict[str, Any]:
        context = cores[name].info.max_context
        return {"id": name, "object": "model", "created": started, "owned_by": "treadle", "max_model_len": context}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in cores]})

    @app.get("/v1/models/{name:path}")
    async def model(http: Request) -> Response:
        return json_response(card(served(http.path_params["name"])))

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        try:
            body = await read_json(http, settings)
            name = served(body.get("model"))
            return await while_connected(http.receive, chat.respond(body, name, cores[name], settings))
        except ClientDisconnect:
            return Response(status_code=CLIENT_HAS_GONE)
        except Exception as error:
            return openai_error_response(error)

    return _guarded(app, settings.api_key)


async def _refuse(http: Request, error: Exception) -> Response:
    return openai_error_response(error)


def _guarded(app: ASGIApp, key: str | None) -> ASGIApp:
    """Outside the router, so that no route can be added without it. It leaves `send` alone: a token pays nothing."""

    def refusal(headers: Headers) -> Refusal | None:
        # Without CORS headers a web page cannot read the answer, but it could still make the server work.
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            return Refusal(403, "requests from other sites' web pages are not allowed")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if key is None or (
            scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
        ):
            return None
        return Refusal(401, "send the server's API key as `Authorization: Bearer KEY`", "invalid_api_key")

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refused = scope["type"] != "lifespan" and scope["path"] != "/health" and refusal(Headers(scope=scope))
        await (openai_error_response(refused) if refused else app)(scope, receive, send)

    return guard
