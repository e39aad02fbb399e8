"""The interface of a model family's preprocessor, which turns media into prompt text and tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.audio.sound import Sound
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.video.frames import Clip

ReadJson = Callable[[str], dict[str, Any]]  # a checkpoint's JSON file by name, {} if it has none
Tensors = dict[str, NDArray[Any]]

# At detail "auto", the most that a small picture's edges are stretched to fill more tiles; see benchmarks/detail.py.
AUTO_ENLARGEMENT = 2.0


@dataclass(frozen=True, slots=True)
class Plan:
    """How one item appears in a prompt. It is computed from the item's size, without decoding."""

    text: str  # takes the placeholder's place in the prompt, with one `token` for each row of the embedding
    grid: tuple[int, ...]  # the family's own layout, such as (rows, columns) of tiles
    options: str  # all else that decides the tensors, for the cache key
    token: str = ""  # the token that the embedding's rows replace, if that is not the placeholder


class Preprocessor:
    """The base of all preprocessors. A family overrides the placeholder, plan and tensors of each kind it takes.

    `detail` is "high" for transformers' own layout, "low" for a small one, and "auto" for "high" without much enlarging
    of small pictures. `budget` is a number of embedding rows: the plan is the largest that fits, or else the smallest
    possible.
    """

    # What the chat template writes for an item. Without a video's, its frames are shown as pictures with their times.
    placeholder = ""
    video_placeholder = ""
    audio_placeholder = ""
    video_as_text = False  # the template knows no video parts, and is given the placeholder as a text part

    fps, max_frames = 1.0, 64  # how a video is sampled unless the caller says

    def __init__(self, read_json: ReadJson) -> None:
        pass

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        """Chooses a picture's layout, without decoding it."""
        raise NotImplementedError

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """Decodes a picture into the vision tower's inputs, by name."""
        raise NotImplementedError

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        """Chooses the layout of sampled frames. If it is over the budget, the caller retries with fewer frames."""
        raise NotImplementedError

    def video_tensors(self, clip: Clip, plan: Plan) -> Tensors:
        """Decodes a clip's frames into the vision tower's inputs, by name."""
        raise NotImplementedError

    def plan_audio(self, sound: Sound) -> Plan:
        """Chooses the layout of a whole sound, of any length."""
        raise NotImplementedError

    def audio_tensors(self, sound: Sound, plan: Plan) -> Tensors:
        """Decodes a sound into the audio tower's inputs, by name."""
        raise NotImplementedError

    def rope_positions(self, length: int, placed: Sequence[tuple[Plan, Sequence[int]]]) -> NDArray[np.int32] | None:
        """Returns [length, 3] M-RoPE positions, or None. `placed` has each item's plan and its rows' positions."""
        return None
