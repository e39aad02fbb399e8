"""vLLM's `mm_processor_kwargs`: defaults for every item of a prompt, which an item's own settings override."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from treadle_multimodal import Clip, Picture
from treadle_types.errors import RequestError
from treadle_types.media import Media, Video

Visual = TypeVar("Visual", Picture, Clip)


@dataclass(frozen=True, slots=True)
class ProcessorOptions:
    """The checked `mm_processor_kwargs` of one request."""

    fps: float | None = None
    num_frames: int | None = None
    max_pixels: int | None = None  # of a picture or frame, before the model's own resizing
    do_image_splitting: bool | None = None

    def detail(self, item: Media) -> str:
        detail: str = getattr(item, "detail", "auto")
        return detail if detail != "auto" else {None: "auto", True: "high", False: "low"}[self.do_image_splitting]

    def sampling(self, item: Media) -> tuple[float | None, int | None]:
        if isinstance(item, Video) and (item.fps or item.frames):
            return item.fps, item.frames
        return self.fps, self.num_frames

    def capped(self, visual: Visual) -> Visual:
        """Scales the picture's or clip's size down to `max_pixels`."""
        scale = math.sqrt((self.max_pixels or math.inf) / (visual.width * visual.height))
        if scale >= 1:
            return visual
        return replace(visual, width=max(int(visual.width * scale), 1), height=max(int(visual.height * scale), 1))


def parse_processor_options(given: Mapping[str, Any]) -> ProcessorOptions:
    known = [field.name for field in fields(ProcessorOptions)]
    for name, value in given.items():
        if name not in known:
            raise RequestError(f"mm_processor_kwargs takes {', '.join(known)}, and not {name!r:.60}")
        if name == "do_image_splitting":
            is_good, wanted = isinstance(value, bool), "true or false"
        else:
            types, wanted = ((int, float), "a number above 0") if name == "fps" else ((int,), "a whole number above 0")
            is_good = type(value) in types and 0 < value < 2**31
        if value is not None and not is_good:
            raise RequestError(f"mm_processor_kwargs.{name} must be {wanted}, not {value!r:.60}")
    return ProcessorOptions(**given)
