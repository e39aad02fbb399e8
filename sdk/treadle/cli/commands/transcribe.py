"""`treadle transcribe`: recordings to text, JSON or subtitles."""

import json
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from treadle.cli import models
from treadle.cli.console import SOME_FAILED, notice, printable
from treadle.cli.inputs import channel_names
from treadle.cli.output.suffixes import check_suffix
from treadle.cli.progress import FileProgress
from treadle.concurrency.flow import finish
from treadle.concurrency.progress import with_listener, with_status
from treadle.cores.default_models import SPEECH_MODEL
from treadle.cores.speech import SpeechOptions, Transcript, speech_request, transcribe, transcription_status
from treadle.flags.errors import UsageError
from treadle.types.job import Core
from treadle_types.errors import MediaError, ServerError, TreadleError
from treadle_types.media import Audio
from treadle_types.system.atomic import atomic_write

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
FILES_AT_ONCE = 8  # so that short ones share a batch


def run(args: Namespace) -> int:
    if not args.layout:
        check_suffix(args.output, SUFFIXES.values())
    by_suffix = {suffix: layout for layout, suffix in SUFFIXES.items()} | {".jsonl": "json"}
    layout = args.layout or by_suffix.get(args.output.suffix.lower() if args.output else "", "text")
    options = SpeechOptions(language=args.language, translate=args.translate, prompt=args.prompt)
    recordings = [Audio(_source(name), channels=channel_names(args.channels)) for name in args.files]
    speech_request(recordings[0], **options)  # a bad option is refused before the model loads
    targets = _targets(args.files, args.output, layout)
    written: set[Path] = set()
    status = 0
    with (
        ThreadPoolExecutor(FILES_AT_ONCE) as workers,
        closing(models.load(args, SPEECH_MODEL if args.model is None else args.model)) as core,
        closing(FileProgress(len(recordings))) as progress,
    ):
        results = _results(workers, core, recordings, options, progress)
        for name, target, result in zip(args.files, targets, results, strict=True):
            with progress.step():
                if isinstance(result, TreadleError):
                    status = SOME_FAILED
                    notice(result if name in str(result) else f"{name}: {result}")
                text = _format_result(name, result, layout, titled=targets.count(target) > 1)
                if target is None:
                    print(printable(text), end="", flush=True)
                elif text or isinstance(result, Transcript):
                    _write(target, text.encode(errors="replace"), first=target not in written)
                    written.add(target)
    return status


def _write(target: Path, content: bytes, first: bool) -> None:
    """Write a transcript. The first replaces an existing file, and later ones are appended."""
    with atomic_write(target.resolve()) if first and target.is_file() else target.open("ab") as file:
        file.write(content)


def _source(name: str) -> object:
    return sys.stdin.buffer if name == "-" else name if name.startswith(("http://", "https://")) else Path(name)


def _targets(names: Sequence[str], output: Path | None, layout: str) -> list[Path | None]:
    """Choose the file for each transcript. None means standard output."""
    if output is None:
        return [None] * len(names)
    if output.is_dir() or (len(names) > 1 and not output.suffix):
        targets = [output / (Path(name).stem + SUFFIXES[layout]) for name in names]
        if len(set(targets)) < len(targets):
            raise UsageError(f"two files would both be written to {max(targets, key=targets.count)}; rename one")
        output.mkdir(parents=True, exist_ok=True)
    elif len(names) > 1 and layout in ("srt", "vtt"):
        raise UsageError("subtitles need a file each; give -o a folder")
    elif not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    else:
        targets = [output] * len(names)
    if clashes := set(map(os.path.realpath, targets)) & set(map(os.path.realpath, names)):
        raise UsageError(f"{min(clashes)} is one of the recordings, and would be overwritten")
    return list(targets)


def _results(
    workers: ThreadPoolExecutor, core: Core, recordings: Sequence[Audio], options: SpeechOptions, progress: FileProgress
) -> Iterator[Transcript | TreadleError]:
    """Yield each recording's transcript or error in order, with up to `FILES_AT_ONCE` running."""
    yielded = 0  # also the index of the recording whose status is shown

    def transcribe_one(index: int, audio: Audio) -> Transcript | TreadleError:
        flow = with_status(
            transcribe(getattr(core, "transcriber", None) or core, audio, **options), transcription_status
        )
        try:
            return finish(with_listener(flow, lambda status: progress.set_status(status) if index == yielded else None))
        except (MediaError, ServerError) as error:
            return error

    futures: deque[Future[Transcript | TreadleError]] = deque()
    for index, audio in enumerate(recordings):
        futures.append(workers.submit(transcribe_one, index, audio))
        if len(futures) == FILES_AT_ONCE:
            yield futures.popleft().result()
            yielded += 1
    while futures:
        yield futures.popleft().result()
        yielded += 1


def _format_result(name: str, result: Transcript | TreadleError, layout: str, titled: bool) -> str:
    if layout == "json":
        fields = result.to_dict() if isinstance(result, Transcript) else {"error": str(result)}
        return json.dumps({"file": name, **fields}, ensure_ascii=False) + "\n"
    if not isinstance(result, Transcript):
        return ""
    text = result.srt() if layout == "srt" else result.vtt() if layout == "vtt" else f"{result}\n".lstrip()
    return f"==> {name} <==\n{text}" if titled else text
