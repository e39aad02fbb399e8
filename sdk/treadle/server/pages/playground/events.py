"""The events that the playground's page reads: the SDK's events, token counts, and a summary at the end."""

from dataclasses import asdict
from typing import Any

from treadle.cores import Update
from treadle.server.api.common.replies import data_event
from treadle.server.http.errors import HttpError
from treadle.types.reply import Reply


class PlaygroundWriter:
    """An `EventWriter` for the playground's page."""

    def begin(self) -> str:
        return ""

    def update(self, update: Update) -> str:
        if update.index or not (update.events or update.token_ids):
            return ""
        return _event("update", events=list(map(asdict, update.events)), tokens=len(update.token_ids))

    def end(self, reply: Reply) -> str:
        summary = {"usage": asdict(reply.usage), "confidence": reply.confidence, "notices": reply.notices}
        return _event("end", finish_reason=reply.finish_reason, **summary)

    def fail(self, error: HttpError) -> str:
        return _event("error", message=str(error))


def _event(kind: str, **fields: Any) -> str:
    return data_event({"type": kind, **fields})
