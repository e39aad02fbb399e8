"""Extracts `treadle extract`'s records from files, in the command's own process or in a worker of Ray's."""

from argparse import Namespace
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from treadle.bulk.mapping import Mapper
from treadle.cli import models
from treadle.cli.inputs import POLICY
from treadle.concurrency.flow import Stream, Wait, finish, flat_map
from treadle.concurrency.progress import with_listener, with_progress
from treadle.cores.default_models import EXTRACTION_MODEL, SPEECH_MODEL, default_quantization
from treadle.extraction.bulk import ExtractionWork
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import DefaultModels, GivenModel, ModelChoice
from treadle.extraction.record import Extraction, Extractions
from treadle.flags.loading import load_options
from treadle_engine import import_torch, prefetch_packs
from treadle_types.errors import MediaError, TreadleError
from treadle_types.media import Media

# Enough to share the cost of reading the weights, and few enough that results come steadily and a crash loses little.
FILES_AT_ONCE = 8

FileOutcome: TypeAlias = list[dict[str, Any]] | TreadleError  # a file's JSON lines, each without `file`, or its error


class FileExtractor:
    """Extracts the records of each file.

    It loads the first file's model at once, so that a model that cannot load stops the command early.
    """

    def __init__(self, args: Namespace, first: Media, has_sound: bool, options: Mapping[str, Any]) -> None:
        self._with_confidence, self._extractor = args.confidence, Extractor(**options)
        self._models = _model_choice(args, has_sound)
        self.close = self._models.close
        try:
            if args.model is None:
                self._load_default_model(first, load_options(args))
        except MediaError:  # reported later, as that file's result
            pass
        except BaseException:
            self.close()
            raise

    def __call__(
        self,
        files: Sequence[Media],
        checkpoint: Path | None = None,
        on_status: Callable[[str], object] = lambda status: None,
    ) -> Generator[FileOutcome, None, None]:
        """Yield each file's records or error, in order."""
        mapper = Mapper(files, concurrency=FILES_AT_ONCE, checkpoint=checkpoint, progress=False, asynchronous=False)
        flow = mapper.results(ExtractionWork(self._extractor, self._models), POLICY)
        with Stream(with_listener(flow, on_status)) as replies:
            for reply in replies:
                if isinstance(reply, Extractions):
                    yield [self._part_line(record) for record in reply.records]
                else:
                    assert isinstance(reply, Extraction | TreadleError)
                    yield reply if isinstance(reply, TreadleError) else [reply.to_dict(self._with_confidence)]

    def _load_default_model(self, first: Media, keywords: Mapping[str, Any]) -> None:
        """The file's words choose the model. While they are read, begin what downloads nothing, for the usual one."""

        def meanwhile(wait: Wait) -> list[Wait]:
            if "base_url" not in keywords:
                import_torch()
            return [wait]

        with closing(prefetch_packs(EXTRACTION_MODEL, {"quantization": default_quantization("cpu"), **keywords})):
            text = finish(with_progress(flat_map(self._models.read(first), meanwhile), "reading the first file"))
            finish(self._models.core_for([text]))

    def _part_line(self, record: Extraction[Any]) -> dict[str, Any]:
        """The line of a page or document. As a file's does, it has `data` or `error`."""
        part = {"attachment": record.attachment, "pages": record.pages}
        return part | ({"error": str(record.error)} if record.error else record.to_dict(self._with_confidence))


def _model_choice(args: Namespace, has_sound: bool) -> ModelChoice:
    if args.model is not None:
        return GivenModel(models.load(args, args.model, has_sound))
    transcriber = load_options(args).get("transcriber", SPEECH_MODEL)
    # The default models get text that is already extracted, so they need no reader or transcriber of their own.
    text_args = Namespace(
        **{name: value for name, value in vars(args).items() if name not in ("reader", "transcriber")}
    )
    speech_flags = ("model", "device", "backend", "base_url", "api_key")
    speech_args = Namespace(**{name: value for name, value in vars(args).items() if name in speech_flags})
    return DefaultModels(
        lambda name: models.load(speech_args if name == transcriber else text_args, name),
        POLICY,
        getattr(args, "reader", None),
        transcriber,
    )
