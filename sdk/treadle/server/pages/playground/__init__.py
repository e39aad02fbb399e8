"""The playground: one page, and the routes that only it reads."""

import hashlib
from base64 import b64encode
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from treadle.server.api.chat.body import ChatBody
from treadle.server.api.chat.request import read_request
from treadle.server.api.common.generation import read_body
from treadle.server.calls import CurrentCall
from treadle.server.http.streaming import EventStream
from treadle.server.pages.playground.events import PlaygroundWriter
from treadle.server.pages.playground.media import PagePictureBody, page_picture, with_named_media

# They share one scope, and run in this order.
SCRIPTS = (
    *("elements", "json", "advice", "examples", "bodies", "snippets"),
    *("result", "record", "files", "undo", "form", "run"),
)

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page(call: CurrentCall) -> Response:
    settings = call.settings
    max_file_bytes = min(settings.media.max_bytes, settings.max_body * 3 // 4)  # a body holds files in base64
    html, policy = _assembled(bool(settings.keys), max_file_bytes)
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(html, headers=headers, media_type="text/html")


@router.post("/playground/run")
async def run(call: CurrentCall) -> Response:
    """Takes the body of a chat completion. Its events are the page's own, and may change with it."""
    body, core = await read_body(call, ChatBody)
    request, tools = await call.offload(read_request, body, core.info)
    await tools.compile_grammars()
    return await EventStream.open(core, await with_named_media(request, body.messages, call), PlaygroundWriter())


@router.post("/playground/page")
async def picture(call: CurrentCall) -> Response:
    """One page of a picture or a PDF, for the boxes of its sources. Browsers cannot draw a PDF, TIFF or HEIC."""
    body, core = await read_body(call, PagePictureBody)
    return Response(
        await page_picture(body, core, call), headers={"Cache-Control": "no-store"}, media_type="image/jpeg"
    )


@cache
def _assembled(keyed: bool, max_file_bytes: int) -> tuple[str, str]:
    """The page with its style and script inline, and a policy that lets nothing else run or load."""

    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text(encoding="utf-8")

    def source(text: str) -> str:
        return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("style.css"), "\n".join(read(f"scripts/{name}.js") for name in SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {source(script)}; style-src {source(style)}; connect-src 'self'; "
        "img-src blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    html = read("page.html").format(style=style, script=script, keyed=str(keyed).lower(), max_file_bytes=max_file_bytes)
    return html, policy
