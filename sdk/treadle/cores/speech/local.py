"""The core for a speech model in this process."""

from typing import TYPE_CHECKING, Any

from treadle.cores.host import Host
from treadle.cores.speech.request import SpeechRequest
from treadle.types.job import Job
from treadle_engine import Checkpoint, EngineOptions
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine import SpeechEngine  # noqa: F401

RECORDING_THREADS = 32


def is_speech(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "whisper"


class SpeechCore(Host["SpeechEngine"]):
    """Gives each recording a thread, which cuts it into windows for the engine."""

    def __init__(self, model: str, *, media_policy: MediaPolicy | None = None, **options: Any) -> None:
        from treadle_engine import SpeechEngine  # loads torch

        if options.get("max_context") is not None:
            raise ModelError(f"max_context does not apply to {model}, which is a speech model")
        super().__init__(SpeechEngine(model, EngineOptions(**options)), "speech", media_policy, RECORDING_THREADS)

    def _identity_settings(self, line: int) -> list[Any]:
        return [self.info.quantization, self.engine.options.dtype]

    def _start(self, request: Any, job: Job) -> None:
        from treadle.cores.speech.transcription import Transcription

        if not isinstance(request, SpeechRequest):
            raise ModelError(f"{self.info.model} is a speech model: it can only transcribe")
        Transcription(self.engine, request, job).run(self.media_policy)
