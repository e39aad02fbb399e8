"""The routes that are about the server itself."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from treadle.server.api import profiling
from treadle.server.calls import CurrentCall, HttpCall, Service
from treadle.server.http.errors import HttpError, json_response
from treadle.server.registry.served_model import ServedModel
from treadle_engine import compute_thread, device_fault

router = APIRouter(tags=["Operations"])


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(call: CurrentCall) -> Response:
    """200 while the server can answer; 503 while it drains, after a device has failed, or when one step is stuck."""
    service = call.service
    if service.draining:
        return json_response({"status": "draining"}, 503)
    if device_fault():
        return json_response({"status": "device_failed"}, 503)
    if compute_thread.stopped or compute_thread.stalled_for() > service.settings.stuck_seconds:
        return json_response({"status": "stuck"}, 503)
    return json_response({"status": "ok"})


@router.get("/metrics", response_class=Response)
async def metrics(call: CurrentCall) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(call.service.models.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(call: CurrentCall) -> Response:
    """Every model, loaded or not, as both OpenAI and Anthropic list them."""
    service = call.service
    stages = [value for name, value in call.http.query_params.multi_items() if name in ("lifecycle", "lifecycle[]")]
    names = service.models.names if not stages or "active" in ",".join(stages).split(",") else []
    cards, (first, last) = [_card(service, name) for name in names], (names[0], names[-1]) if names else (None, None)
    return json_response({"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last})


@router.get("/v1/models/{name:path}")
async def model(call: CurrentCall, name: str) -> Response:
    """One model."""
    return json_response(_card(call.service, call.service.models.resolve(name)))


@router.post("/profile")
async def profile(call: CurrentCall, seconds: Annotated[float, Query(gt=0, le=profiling.MAX_SECONDS)] = 1) -> Response:
    """A torch profiler trace of the next seconds, for Perfetto. Needs `--allow-profile`."""
    _require(call.settings.allow_profile, "--allow-profile")
    return Response(await profiling.trace(seconds), media_type="application/json")


@router.post("/sleep")
async def sleep(call: CurrentCall, model: str | None = None) -> Response:
    """Free the memory of one chat model, or of all, until `/wake_up`. Needs `--allow-sleep`."""
    for entry in _sleepable_models(call, model):
        await asyncio.to_thread(entry.core.sleep)
    return await is_sleeping(call, model)


@router.post("/wake_up")
async def wake_up(call: CurrentCall, model: str | None = None) -> Response:
    """Undo `/sleep`. Needs `--allow-sleep`."""
    for entry in _sleepable_models(call, model):
        await asyncio.to_thread(entry.core.wake)
    return await is_sleeping(call, model)


@router.get("/is_sleeping")
async def is_sleeping(call: CurrentCall, model: str | None = None) -> Response:
    """Whether the model, or any model, is asleep. Needs `--allow-sleep`."""
    return json_response({"is_sleeping": any(entry.asleep for entry in _sleepable_models(call, model))})


def _sleepable_models(call: HttpCall, name: str | None) -> list[ServedModel]:
    service = call.service
    _require(service.settings.allow_sleep, "--allow-sleep")
    names = service.models.names if name is None else [service.models.resolve(name, "chat")]
    entries = (service.models.entries[name] for name in names)
    return [entry for entry in entries if entry.engine]


def _require(enabled: bool, flag: str) -> None:
    if not enabled:
        raise HttpError(403, f"this route is off; start the server with {flag}", "route_disabled")


def _card(service: Service, name: str) -> dict[str, Any]:
    entry = service.models.entries[name]
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "treadle",
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        **dict.fromkeys(("max_model_len", "max_input_tokens"), entry.info and entry.info.max_context),
        "kind": entry.listing.kind,
        "loaded": entry.core is not None,
    }
