"""A recording's transcript, for a model that cannot hear."""

from collections.abc import Callable, Sequence

from treadle.concurrency.flow import Stream
from treadle.cores.reading.results import check_cancelled
from treadle.cores.speech import Segment, Transcript, transcribe
from treadle.types.job import Core
from treadle_types.media import Audio

LINE_SECONDS = 20  # of one voice, after which the time is given again
PAUSE_SECONDS = 2  # of silence that ends a line


def transcribed(core: Core, audio: Audio, cancelled: Callable[[], bool]) -> Sequence[Segment]:
    """Transcribe a recording with a speech core. This blocks."""
    with Stream(transcribe(core, audio)) as stream:
        for _ in stream:
            check_cancelled(cancelled)
        return tuple(stream.reply.segments)


def timed_lines(segments: Sequence[Segment]) -> str:
    """Lines such as "[1:05] agent: It arrived broken."."""
    lines: list[list[Segment]] = []
    for segment in segments:
        if lines and _continues(lines[-1], segment):
            lines[-1].append(segment)
        else:
            lines.append([segment])
    return "\n".join(f"[{_clock(line[0].start)}] {Transcript(line, None, 0)}" for line in lines) or "(no speech)"


def _continues(line: Sequence[Segment], segment: Segment) -> bool:
    is_same_turn = line[-1].channel == segment.channel and segment.start - line[-1].end < PAUSE_SECONDS
    return is_same_turn and segment.end - line[0].start < LINE_SECONDS


def _clock(seconds: float) -> str:
    hours, minutes, rest = int(seconds) // 3600, int(seconds) // 60 % 60, int(seconds) % 60
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"
