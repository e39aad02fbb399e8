"""Extracts `treadle extract`'s records from files, in the command's own process or in a worker of Ray's."""

from argparse import Namespace
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from treadle.bulk.mapping import Mapper
from treadle.cli import models
from treadle.cli.inputs import POLICY
from treadle.concurrency.flow import Stream, finish
from treadle.concurrency.progress import with_listener, with_progress
from treadle.cores.default_models import SPEECH_MODEL
from treadle.extraction.bulk import ExtractionWork
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import DefaultModels, GivenModel, ModelChoice
from treadle.extraction.record import Extraction
from treadle.flags.loading import load_options
from treadle_types.errors import MediaError, TreadleError
from treadle_types.media import Media

# Enough to share the cost of reading the weights, and few enough that results come steadily and a crash loses little.
FILES_AT_ONCE = 8

Outcome: TypeAlias = dict[str, Any] | TreadleError  # a line without its `file`, or why there is none


class FileExtractor:
    """Loads the model that the first file needs at once, so that one which cannot load stops the command."""

    def __init__(self, args: Namespace, first: Media, has_sound: bool, options: Mapping[str, Any]) -> None:
        self._with_confidence, self._extractor = args.confidence, Extractor(**options)
        self._models = _model_choice(args, has_sound)
        self.close = self._models.close
        try:
            if args.model is None:
                text = finish(with_progress(self._models.read(first), "reading the first file"))
                finish(self._models.core_for([text]))
        except MediaError:  # the file fails alone, in its turn
            pass
        except BaseException:
            self.close()
            raise

    def __call__(
        self,
        files: Sequence[Media],
        checkpoint: Path | None = None,
        on_status: Callable[[str], object] = lambda status: None,
    ) -> Generator[Outcome, None, None]:
        """For each file, in order."""
        mapper = Mapper(files, concurrency=FILES_AT_ONCE, checkpoint=checkpoint, progress=False, asynchronous=False)
        flow = mapper.results(ExtractionWork(self._extractor, self._models), POLICY)
        with Stream(with_listener(flow, on_status)) as replies:
            for reply in replies:
                assert isinstance(reply, Extraction | TreadleError)
                yield reply if isinstance(reply, TreadleError) else reply.to_dict(self._with_confidence)


def _model_choice(args: Namespace, has_sound: bool) -> ModelChoice:
    if args.model is not None:
        return GivenModel(models.load(args, args.model, has_sound))
    transcriber = load_options(args).get("transcriber", SPEECH_MODEL)
    # The default models get words that are read already, so they need no reader or transcriber of their own.
    bare = Namespace(**{name: value for name, value in vars(args).items() if name not in ("reader", "transcriber")})
    for_speech = ("model", "device", "backend", "base_url", "api_key")
    speech = Namespace(**{name: value for name, value in vars(args).items() if name in for_speech})
    return DefaultModels(
        lambda name: models.load(speech if name == transcriber else bare, name),
        POLICY,
        getattr(args, "reader", None),
        transcriber,
    )
