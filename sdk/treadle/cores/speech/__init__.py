"""Speech to text. `is_speech` and `SpeechCore` are in the module `local`, which loads the engine."""

from treadle.cores.speech.flows import segments, transcribe, transcription_status
from treadle.cores.speech.request import SpeechOptions, SpeechRequest, TranscriptUpdate, speech_request
from treadle.cores.speech.transcript import Segment, Transcript, Word

__all__ = [
    "Segment",
    "SpeechOptions",
    "SpeechRequest",
    "Transcript",
    "TranscriptUpdate",
    "Word",
    "segments",
    "speech_request",
    "transcribe",
    "transcription_status",
]
