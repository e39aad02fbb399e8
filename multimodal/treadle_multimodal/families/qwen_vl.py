"""Qwen's models see a picture at its own shape, a token for each square cell, and a video two frames at a time.

A token has three positions: its time, its row and its column. A plan's grid is the number of each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle_multimodal.families.settings import (
    CLIP_MEAN_STD,
    PICTURE_TOKENS,
    STANDARD_MEAN_STD,
    PixelNormalizer,
    ProcessorConfig,
    largest_grid,
    read_settings,
)
from treadle_multimodal.image.picture import Picture
from treadle_multimodal.preprocess import Plan, Preprocessor, ReadJson, Tensors
from treadle_multimodal.video.frames import Clip

IMAGE, VIDEO, OPENER, CLOSER = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
# The most tokens at each detail. Published settings let a short video take far more than 15,000.
FRAME_TOKENS = {"low": 64, "auto": 768}
VIDEO_TOKENS = {"low": 4096, "auto": 12288}
MAX_FRAMES = 128


@dataclass(frozen=True, slots=True)
class TimedPlan(Plan):
    """A plan for a video with no timestamps in its text. `ticks` are its positions on the time axis."""

    ticks: tuple[int, ...] = ()


class SmartResizer:
    """transformers' `smart_resize` under one set of settings: the checkpoint's for pictures, or for videos."""

    def __init__(self, settings: dict[str, Any], cell: int, minimum: int, maximum: int) -> None:
        self.cell, self.normalizer = cell, PixelNormalizer(settings)
        edges = ProcessorConfig(ProcessorConfig(settings.get("size")) | settings)
        self.minimum = edges.size("min_pixels", edges.get("shortest_edge", minimum), maximum=1 << 40)
        self.maximum = edges.size("max_pixels", edges.get("longest_edge", maximum), maximum=1 << 40)

    def cells(self, width: int, height: int, limit: float, frames: int = 1) -> tuple[int, int]:
        """Returns the rows and columns of merged patches. The settings bound the pixels of all `frames` together."""
        cell, area = self.cell, frames * height * width
        rows, columns = round(height / cell), round(width / cell)
        if frames * rows * columns * cell**2 > self.maximum:
            shrink = math.sqrt(area / self.maximum)
            rows, columns = math.floor(height / shrink / cell), math.floor(width / shrink / cell)
        elif frames * rows * columns * cell**2 < self.minimum:
            grow = math.sqrt(self.minimum / area)
            rows, columns = math.ceil(height * grow / cell), math.ceil(width * grow / cell)
        if max(rows, 1) * max(columns, 1) > limit:
            return largest_grid(width, height, limit)
        return max(rows, 1), max(columns, 1)

    def pixels(self, plan: Plan) -> tuple[int, int]:
        return plan.grid[2] * self.cell, plan.grid[1] * self.cell


class Qwen2Vl(Preprocessor):
    placeholder, video_placeholder = IMAGE, VIDEO
    _patch, _video_colours, _video_pixels = 14, CLIP_MEAN_STD, (128 * 28**2, 768 * 28**2)

    def __init__(self, read_json: ReadJson) -> None:
        config = read_json("config.json")
        vision = ProcessorConfig(config.get("vision_config"))
        cell = vision.size("patch_size", self._patch) * vision.size("spatial_merge_size", 2)
        self._temporal_patch_size = vision.size("temporal_patch_size", 2)
        timed = config.get("model_type") == "qwen2_5_vl"
        self._tokens_per_second = float(vision.get("tokens_per_second", 4)) if timed else None
        images, videos = (read_settings(read_json, part) for part in ("image_processor", "video_processor"))
        self._images = SmartResizer(CLIP_MEAN_STD | images, cell, 56**2, 1280 * 28**2)
        self._videos = SmartResizer(self._video_colours | videos, cell, *self._video_pixels)
        self.fps = float(videos.get("fps", 2))
        self.max_frames = min(videos.size("max_frames", MAX_FRAMES, maximum=1 << 20), MAX_FRAMES)

    def plan(self, picture: Picture, detail: str, budget: int | None = None) -> Plan:
        limit = min(PICTURE_TOKENS.get(detail, math.inf), budget or math.inf)
        rows, columns = self._images.cells(picture.width, picture.height, limit)
        return Plan(IMAGE * (rows * columns), (1, rows, columns), "qwen")

    def tensors(self, picture: Picture, plan: Plan) -> Tensors:
        """`pixels` is float32 [1, 3, height, width], normalized."""
        return {"pixels": self._images.normalizer.picture(picture, *self._images.pixels(plan))}

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        pairs = -(-len(clip.times) // self._temporal_patch_size)
        rows, columns = self._videos.cells(clip.width, clip.height, _frame_limit(detail, budget, pairs))
        text = VIDEO * (pairs * rows * columns)
        return TimedPlan(text, (pairs, rows, columns), "qwen video", ticks=self._ticks(clip, pairs))

    def video_tensors(self, clip: Clip, plan: Plan) -> Tensors:
        """`pixels` is float32 [frames, 3, height, width], normalized."""
        size = self._videos.pixels(plan)
        return {"pixels": self._videos.normalizer.stack(clip.frames(at_least=size), len(clip.times), *size)}

    def rope_positions(self, length: int, placed: Sequence[tuple[Plan, Sequence[int]]]) -> NDArray[np.int32] | None:
        """Returns [length, 3] positions. Text advances on all three axes, from past the highest position before it."""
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
        if self._tokens_per_second is None:
            return tuple(range(pairs))
        times, gaps = np.asarray(clip.times), np.diff(clip.times)
        if len(gaps) and gaps.max() > 2.01 * gaps.min():  # more than rounding to whole frames explains
            ticks = (times[:: self._temporal_patch_size] - times[0]) * self._tokens_per_second
        else:  # in float32, as transformers does, since the result is rounded down
            seconds = np.float32(self._temporal_patch_size * clip.duration / len(times))
            step = seconds * np.float32(self._tokens_per_second)
            ticks = np.arange(pairs, dtype=np.float32) * step
        return tuple(map(int, ticks))


class Qwen3Vl(Qwen2Vl):
    """Writes each pair of frames like a picture, after a timestamp in text."""

    video_placeholder = OPENER + VIDEO + CLOSER
    _patch, _video_colours, _video_pixels = 16, STANDARD_MEAN_STD, (128 * 32**2, 768 * 32**2)

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        size = self._temporal_patch_size
        times = [*clip.times, *[clip.times[-1]] * (-len(clip.times) % size)]
        middles = [(times[first] + times[first + size - 1]) / 2 for first in range(0, len(times), size)]
        grow = max(self._videos.cell / min(clip.width, clip.height), 1)
        width, height = int(clip.width * grow), int(clip.height * grow)
        rows, columns = self._videos.cells(width, height, _frame_limit(detail, budget, len(middles)), len(times))
        text = "".join(f"<{time:.1f} seconds>{OPENER}{VIDEO * (rows * columns)}{CLOSER}" for time in middles)
        return Plan(text, (len(middles), rows, columns), "qwen video", VIDEO)


def _frame_limit(detail: str, budget: int | None, pairs: int) -> float:
    total_tokens = min(VIDEO_TOKENS.get(detail, math.inf), budget or math.inf)
    return min(FRAME_TOKENS.get(detail, math.inf), total_tokens / pairs)
