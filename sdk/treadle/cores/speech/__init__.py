"""Speech to text. `is_speech` and `SpeechCore` are in the module `local`, which loads the engine."""

from treadle.cores.speech.flows import segments, transcribe, transcribe_stream
from treadle.cores.speech.request import Heard, SpeechOptions, SpeechRequest, speech_request
from treadle.cores.speech.transcript import Segment, Transcript, Word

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
