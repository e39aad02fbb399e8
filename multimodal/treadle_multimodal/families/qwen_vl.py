"""Qwen's models see a picture at its own shape, a token for each square cell, and a video two frames at a time.

A token has three positions: its time, its row and its column. A plan's grid is the number of each.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.families.settings import (
    CLIP_COLOURS,
    HALVES,
    Painter,
    Settings,
    present,
    read_settings,
    reading_settings,
    size,
)
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors

if TYPE_CHECKING:
    from treadle_multimodal.image.picture import Picture
    from treadle_multimodal.video.frames import Clip

IMAGE, VIDEO, OPENER, CLOSER = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
# The most tokens at each detail. Published settings let a phone's photo take 15,000, and a short video far more.
PICTURE_TOKENS = {"low": 256, "auto": 2560}
FRAME_TOKENS = {"low": 64, "auto": 768}
VIDEO_TOKENS = {"low": 4096, "auto": 12288}
MOST_FRAMES = 128


@dataclass(frozen=True, slots=True)
class TimedPlan(Plan):
    """For a video whose rows are one run, so that only their positions tell the time."""

    ticks: tuple[int, ...] = ()


class Sizer:
    """One of the checkpoint's two sets of settings: for pictures, or for videos."""

    def __init__(self, settings: Settings, cell: int, least: int, most: int) -> None:
        self.cell, self.painter = cell, Painter({"resample": PIL.Image.Resampling.BICUBIC} | settings)
        edges = present(settings.get("size")) | settings
        self.least = size(edges, "min_pixels", edges.get("shortest_edge", least), most=1 << 40)
        self.most = size(edges, "max_pixels", edges.get("longest_edge", most), most=1 << 40)

    def cells(self, width: int, height: int, limit: float, frames: int = 1) -> tuple[int, int]:
        """Rows and columns, near the picture's own size. The settings' bounds are on the pixels of all `frames`."""
        cell, area = self.cell, frames * height * width
        rows, columns = round(height / cell), round(width / cell)
        if frames * rows * columns * cell**2 > self.most:
            shrink = math.sqrt(area / self.most)
            rows, columns = math.floor(height / shrink / cell), math.floor(width / shrink / cell)
        elif frames * rows * columns * cell**2 < self.least:
            grow = math.sqrt(self.least / area)
            rows, columns = math.ceil(height * grow / cell), math.ceil(width * grow / cell)
        if max(rows, 1) * max(columns, 1) > limit:
            rows, columns = (int(min(math.sqrt(limit * ratio), limit)) for ratio in (height / width, width / height))
        return max(rows, 1), max(columns, 1)

    def pixels(self, plan: Plan) -> tuple[int, int]:
        return plan.grid[2] * self.cell, plan.grid[1] * self.cell

    def tensors(self, frames: Iterable[PIL.Image.Image], count: int, plan: Plan) -> Tensors:
        """`pixels` is float32 [frames, 3, height, width], normalized."""
        pixels = np.empty((count, 3, *self.pixels(plan)[::-1]), np.float32)
        for out, frame in zip(pixels, frames, strict=True):
            self.painter.draw(out, frame)
        return {"pixels": pixels}


class Qwen2Vl(Preprocessor):
    placeholder, video_placeholder = IMAGE, VIDEO
    _patch, _video_colours, _video_pixels = 14, CLIP_COLOURS, (128 * 28**2, 768 * 28**2)

    def __init__(self, read_json: ReadJson) -> None:
        with reading_settings():
            config = read_json("config.json")
            vision = present(config.get("vision_config"))
            cell = size(vision, "patch_size", self._patch) * size(vision, "spatial_merge_size", 2)
            self._pair = size(vision, "temporal_patch_size", 2)
            timed = config.get("model_type") == "qwen2_5_vl"
            self._ticks_a_second = float(vision.get("tokens_per_second", 4)) if timed else None
            stills, videos = (read_settings(read_json, part) for part in ("image_processor", "video_processor"))
            self._stills = Sizer(CLIP_COLOURS | stills, cell, 56**2, 1280 * 28**2)
            self._videos = Sizer(self._video_colours | videos, cell, *self._video_pixels)
            self.fps = float(videos.get("fps", 2))
            self.most_frames = min(size(videos, "max_frames", MOST_FRAMES, most=1 << 20), MOST_FRAMES)

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        limit = min(PICTURE_TOKENS.get(detail, math.inf), budget or math.inf)
        rows, columns = self._stills.cells(picture.width, picture.height, limit)
        return Plan(IMAGE * (rows * columns), (1, rows, columns), "qwen")

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        return self._stills.tensors([picture.decode(at_least=self._stills.pixels(plan))], 1, plan)

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        pairs = -(-len(clip.times) // self._pair)
        rows, columns = self._videos.cells(clip.width, clip.height, _frame_limit(detail, budget, pairs))
        text = VIDEO * (pairs * rows * columns)
        return TimedPlan(text, (pairs, rows, columns), "qwen video", ticks=self._ticks(clip, pairs))

    def video_tensors(self, clip: Clip, plan: Plan) -> Tensors:
        return self._videos.tensors(clip.frames(at_least=self._videos.pixels(plan)), len(clip.times), plan)

    def rope_positions(self, length: int, placed: Sequence[tuple[Plan, Sequence[int]]]) -> NDArray[np.int32] | None:
        """Text counts on along all three axes, from just past the highest position before it."""
        if not placed:
            return None
        positions, done, following = np.empty((length, 3), np.int32), 0, 0
        for plan, places in placed:
            _, rows, columns = plan.grid
            ticks = plan.ticks if isinstance(plan, TimedPlan) else (0,)
            run = np.stack(np.meshgrid(ticks, range(rows), range(columns), indexing="ij"), -1).reshape(-1, 3)
            for start in places[:: len(run)]:
                positions[done:start] = np.arange(following, following := following + start - done)[:, None]
                positions[start : (done := start + len(run))] = run + following
                following += int(run.max()) + 1
        positions[done:] = np.arange(following, following + length - done)[:, None]
        return positions

    def _ticks(self, clip: Clip, pairs: int) -> tuple[int, ...]:
        if self._ticks_a_second is None:
            return tuple(range(pairs))
        times, gaps = np.asarray(clip.times), np.diff(clip.times)
        if len(gaps) and gaps.max() > 2.01 * gaps.min():  # more than rounding to whole frames explains
            ticks = (times[:: self._pair] - times[0]) * self._ticks_a_second
        else:  # in float32, as transformers does, since the result is rounded down
            step = np.float32(self._pair * clip.duration / len(times)) * np.float32(self._ticks_a_second)
            ticks = np.arange(pairs, dtype=np.float32) * step
        return tuple(map(int, ticks))


class Qwen3Vl(Qwen2Vl):
    """Each pair of frames stands like a picture, after its time in words."""

    video_placeholder = OPENER + VIDEO + CLOSER
    _patch, _video_colours, _video_pixels = 16, HALVES, (128 * 32**2, 768 * 32**2)

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        times = [*clip.times, *[clip.times[-1]] * (-len(clip.times) % self._pair)]
        middles = [(times[first] + times[first + self._pair - 1]) / 2 for first in range(0, len(times), self._pair)]
        grow = max(self._videos.cell / min(clip.width, clip.height), 1)
        width, height = int(clip.width * grow), int(clip.height * grow)
        rows, columns = self._videos.cells(width, height, _frame_limit(detail, budget, len(middles)), len(times))
        text = "".join(f"<{time:.1f} seconds>{OPENER}{VIDEO * (rows * columns)}{CLOSER}" for time in middles)
        return Plan(text, (len(middles), rows, columns), "qwen video", VIDEO)


def _frame_limit(detail: str, budget: int | None, pairs: int) -> float:
    whole = min(VIDEO_TOKENS.get(detail, math.inf), budget or math.inf)
    return min(FRAME_TOKENS.get(detail, math.inf), whole / pairs)
