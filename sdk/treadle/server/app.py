"""Builds the FastAPI app from the routers and the guard middleware."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from treadle.server.api import (
    audio,
    batches,
    chat,
    completions,
    extract,
    messages,
    operations,
    pooling,
    remote,
    responses,
    tokenize,
)
from treadle.server.calls import Service
from treadle.server.guard import RequestGuard
from treadle.server.http.errors import HttpError
from treadle.server.pages import docs, playground

# Routes are tried in order, so the busiest come first.
_API_MODULES = (chat, completions, responses, messages, extract, pooling, remote, audio, batches, tokenize, operations)


def create_app(service: Service) -> FastAPI:
    """Build the app that serves a service's models."""
    app = FastAPI(title="Treadle", version="1", docs_url=None, redoc_url=None)
    app.state.service = service
    app.openapi = cache(partial(docs.specification, app, keyed=bool(service.settings.keys)))  # type: ignore[method-assign]
    app.add_middleware(RequestGuard, service=service)
    if origins := service.settings.origins:  # outside the guard, as a preflight request carries no key
        wildcard = ["*"]
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=wildcard,
            allow_headers=wildcard,
            expose_headers=wildcard,
        )
    app.add_exception_handler(HTTPException, _raise_http_error)
    app.add_exception_handler(RequestValidationError, _raise_http_error)
    for module in (*_API_MODULES, docs, playground):
        app.include_router(module.router)
    return app


async def _raise_http_error(http: Request, error: Exception) -> Response:
    """Raise FastAPI's own errors as `HttpError`, which the guard writes in the client's protocol."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        raise HttpError(400, f"{first['loc'][-1]}: {first['msg']}", param=str(first["loc"][-1]))
    if isinstance(error, HTTPException) and error.status_code == 404:
        raise HttpError(404, f"this server has no route {http.scope['path']!r:.200}; /docs lists those that it has")
    raise HttpError.of(error)
