"""What a model family's preprocessor provides, and which family has which."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from treadle_multimodal.audio.sound import Sound
    from treadle_multimodal.image.picture import Picture
    from treadle_multimodal.video.frames import Clip

ReadJson = Callable[[str], dict[str, Any]]  # a checkpoint's JSON file by name, {} if it has none
Tensors = dict[str, NDArray[Any]]

# At detail "auto", the most that a small picture's edges are stretched to fill more tiles; see benchmarks/detail.py.
AUTO_ENLARGEMENT = 2.0


@dataclass(frozen=True, slots=True)
class Plan:
    text: str  # takes the placeholder's place in the prompt, with one `token` for each row of the embedding
    grid: tuple[int, ...]
    options: str  # all else that decides the tensors, for the cache key
    token: str = ""  # when it is not the placeholder itself


class Preprocessor:
    """A family overrides the placeholder, the plan and the tensors of each kind of item that its model takes.

    A plan is cheap: it decodes nothing. `detail` is "high" for transformers' own layout, "low" for a small one, and
    "auto" for the first without blowing up a small picture. With a `budget` of rows, a plan is the largest that fits,
    or else the smallest there is.
    """

    # What the chat template writes for an item. Without a video's, its frames are shown as pictures with their times.
    placeholder = ""
    video_placeholder = ""
    audio_placeholder = ""
    video_as_text = False  # the template knows no video parts, and is given the placeholder as a text part

    fps, most_frames = 1.0, 64  # how a video is sampled unless the caller says

    def __init__(self, read_json: ReadJson) -> None:
        pass

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        raise NotImplementedError

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        raise NotImplementedError

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        """The frames are chosen already. If this plan is over the budget, it is asked for again with fewer."""
        raise NotImplementedError

    def video_tensors(self, clip: Clip, plan: Plan) -> Tensors:
        raise NotImplementedError

    def plan_audio(self, sound: Sound) -> Plan:
        """For the whole of a sound, of any length."""
        raise NotImplementedError

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        raise NotImplementedError

    def rope_positions(self, length: int, placed: Sequence[tuple[Plan, Sequence[int]]]) -> NDArray[np.int32] | None:
        """[length, 3] for a model with several position axes. `placed` has each item's plan and where its rows are."""
        return None
