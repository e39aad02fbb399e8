"""Speech to text. `is_speech(checkpoint)` and `SpeechCore` are in `treadle.speech.local`, which loads the engine."""

from treadle.speech.flows import segments, transcribe, transcribe_stream
from treadle.speech.request import Heard, SpeechOptions, SpeechRequest, speech_request
from treadle.speech.transcript import Segment, Transcript, Word

__all__ = [
    "Heard",
    "Segment",
    "SpeechOptions",
    "SpeechRequest",
    "Transcript",
    "Word",
    "segments",
    "speech_request",
    "transcribe",
    "transcribe_stream",
]
