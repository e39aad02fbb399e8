"""SmolVLM2 sees pictures as Idefics3 does, and a video as a tile for each frame, in the words it was trained with."""

import os
from datetime import timedelta

from treadle_multimodal.families.idefics3 import DEFAULTS, Idefics3, fit_longest_edge
from treadle_multimodal.families.settings import LONGEST_EDGE, PixelNormalizer, ProcessorConfig, read_settings
from treadle_multimodal.preprocess import Plan, ReadJson, Tensors
from treadle_multimodal.video.frames import Clip

UNITS = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


class SmolVlm(Idefics3):
    # Its template has no case for a video and its tokenizer no token, so this is text that no user could write.
    video_placeholder, video_as_text = f"<video {os.urandom(16).hex()}>", True

    def __init__(self, read_json: ReadJson) -> None:
        super().__init__(read_json)
        settings = read_settings(read_json, "video_processor")
        sampling = ProcessorConfig(settings.get("video_sampling"))
        self.fps = float(sampling.get("fps", settings.get("fps", 1)))
        self.max_frames = sampling.size("max_frames", settings.get("num_frames", 64))
        edges = ProcessorConfig(settings.get("size") or sampling.get("video_size"))
        self._frame_edge = min(edges.size("longest_edge", self._longest, maximum=1 << 20), LONGEST_EDGE)
        self._frame_normalizer = PixelNormalizer(DEFAULTS | settings)

    def plan_video(self, clip: Clip, detail: str, budget: int | None = None) -> Plan:
        count, duration = in_words(len(clip.times)), timedelta(seconds=int(clip.duration))
        text = f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"
        for minutes, seconds in (divmod(int(time), 60) for time in clip.times):
            text += f"\nFrame from {minutes:02d}:{seconds:02d}:{self._global_image_text}"
        grid = len(clip.times), *fit_longest_edge(clip.width, clip.height, self._frame_edge)
        return Plan(text + "\n\n", grid, "smolvlm video", self.placeholder)

    def video_tensors(self, clip: Clip, plan: Plan) -> Tensors:
        (count, width, height), normalizer = plan.grid, self._frame_normalizer
        frames = (frame.resize((width, height), normalizer.filter) for frame in clip.frames(at_least=(width, height)))
        return {"pixels": normalizer.stack(frames, count, self._tile, self._tile)}


def in_words(number: int) -> str:
    if number < 20:
        return UNITS[number]
    if number < 100:
        return TENS[number // 10 - 2] + (f"-{UNITS[number % 10]}" if number % 10 else "")
    unit, name = (100, "hundred") if number < 1000 else (1000, "thousand")
    count, rest = divmod(number, unit)
    return f"{in_words(count)} {name}" + (f"{' and' if rest < 100 else ','} {in_words(rest)}" if rest else "")
