"""The HTTP server. A protocol is a package that translates to and from `treadle.cores`, and holds no logic.

It exposes one `router`, which `app.py` lists:

    router = APIRouter(tags=["OpenAI"])

    @router.post("/v1/things", openapi_extra=json_body(ThingBody))
    async def things(call: CurrentCall) -> Response:
        body, core = await read_body(call, ThingBody)  # a pydantic model; see `api/common/body.py`
        return json_response(...)  # or: await EventStream.open(core, request, writer)

The guard in front of every route checks the key and the body's size, turns any exception into the protocol's own error,
and cancels the handler when its client goes. Work that outlives a request starts in the router's `lifespan`, and
reaches models and settings through `app.state.service`.
"""
