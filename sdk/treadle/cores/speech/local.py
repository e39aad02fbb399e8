"""A speech model in this process, as a core."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treadle.cores.speech.request import SpeechRequest
from treadle.types.job import Info, Job
from treadle_engine.options import EngineOptions
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, OverloadedError, ServerError
from treadle_types.system.forks import OwningProcess

RECORDINGS_AT_ONCE = 32


def is_speech(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "whisper"


class SpeechCore:
    def __init__(self, model: str, *, media_policy: MediaPolicy | None = None, **options: Any) -> None:
        from treadle_engine.speech.engine import SpeechEngine

        for name in ("chat_template", "format", "transcriber", "max_context"):
            if options.pop(name, None) is not None:
                raise ModelError(f"{name} does not apply to {model}, which is a speech model")
        self.engine = engine = SpeechEngine(model, EngineOptions(**options))
        self.info = Info(
            engine.backend_name,
            engine.device,
            engine.options.quantization,
            fallback=False,
            model=model,
            max_context=engine.max_context,
            format=None,
            kind="speech",
        )
        self._policy = media_policy or MediaPolicy()
        self._workers = ThreadPoolExecutor(RECORDINGS_AT_ONCE, thread_name_prefix="treadle-speech")
        self._jobs: set[Job] = set()
        self._door = threading.Lock()
        self._closed = False
        self._process = OwningProcess()
        self.identity = self._identity()  # now, while the files are those that were loaded

    def _identity(self) -> str:
        checkpoint, options = self.engine.checkpoint, self.engine.options
        weights: Any = [checkpoint.name, checkpoint.folder.name]  # on the hub, the folder is named after the commit
        if not checkpoint.on_hub:
            weights = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in checkpoint.weight_files()]
        return json.dumps([weights, options.quantization, options.dtype])

    @property
    def memory_bytes(self) -> int:
        return self.engine.memory_bytes

    def submit(self, request: Any) -> Job:
        self._process.check()
        job, most_waiting = Job(), self.engine.options.max_waiting
        with self._door:
            if not isinstance(request, SpeechRequest):
                job.fail(ModelError(f"{self.info.model} is a speech model: it can only transcribe"))
            elif self._closed:
                job.fail(ServerError("the model is closed"))
            elif len(self._jobs) >= most_waiting + min(RECORDINGS_AT_ONCE, self.engine.options.max_sequences):
                job.fail(OverloadedError(f"too many requests are waiting (max_waiting is {most_waiting})"))
            else:
                self._jobs.add(job)
                self._workers.submit(self._run, request, job)
        return job

    def close(self) -> None:
        if not self._process.is_current:
            return
        with self._door:
            self._closed = True
            jobs = list(self._jobs)
        for job in jobs:
            job.fail(ServerError("the model is closed"))
        self._workers.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def _run(self, request: SpeechRequest, job: Job) -> None:
        from treadle.cores.speech.hearing import Transcription

        try:
            if not job.cancelled:
                Transcription(self.engine, request, job).run(self._policy)
        except BaseException as error:  # raised again in the reader's thread
            job.fail(error)
        finally:
            with self._door:
                self._jobs.discard(job)
