"""`treadle models`: list the models on disk, download one, or remove one."""

import json
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict

from treadle.cli.console import SOME_FAILED, notice, printable
from treadle.flags.errors import UsageError
from treadle_engine import format_size, plan_removal, stored_models
from treadle_types.system.paths import cache_folder

READER = "reader"  # stands for whichever model reads scans


def run(args: Namespace) -> int:
    if args.json and args.action in ("pull", "remove"):
        raise UsageError(f"--json is for the list of models, and does not apply to {args.action}")
    if args.action == "pull":
        for name in args.names:
            _pull(name, args)
            notice(f"{name} is on disk")
    elif args.action == "remove":
        return max(_remove(name, args) for name in args.names)
    elif args.json:
        print(json.dumps([{"name": model.name, "bytes": model.bytes} | asdict(model) for model in stored_models()]))
    else:
        _print_table()
    return 0


def _pull(name: str, args: Namespace) -> None:
    from treadle.cores.loading import open_core
    from treadle.cores.reading.readers import open_reader
    from treadle_engine import pull_model

    if name != READER:
        pull_model(name, args.revision, args.trust_remote_code)
    elif args.revision or args.trust_remote_code:
        raise UsageError(f"--revision and --trust-remote-code do not apply to {READER}")
    elif (reader := open_reader("auto", open_core)) is None:
        raise UsageError("TREADLE_READER is none, so there is no reader to pull")
    else:
        with closing(reader):
            reader()


def _remove(name: str, args: Namespace) -> int:
    """Say what will go, and then delete it. The status is 1 if the user declines."""
    removal = plan_removal(name)
    downloaded, packed = removal.downloaded_bytes, removal.packed_bytes
    if removal.repository:
        shared = "this is the Hugging Face cache, so other programs that use the model lose it too"
        notice(f"{name}: {format_size(downloaded)} of downloads in {removal.repository}; {shared}")
    if removal.made:
        notice(f"{name}: {format_size(packed)} of Treadle's packed cache in {cache_folder()}")
    if args.dry_run:
        return 0
    if removal.repository and not args.yes and not _confirmed(f"Remove {name}?"):
        notice(f"kept {name}")
        return SOME_FAILED
    removal.execute()
    notice(f"removed {format_size(downloaded + packed)} of {name}")
    return 0


def _confirmed(question: str) -> bool:
    """Ask the person at the terminal. A script has none, and has said what it wants."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    print(printable(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_table() -> None:
    if not (models := stored_models()):
        notice("no models are on disk; `treadle models pull NAME` downloads one")
        return
    rows = [
        (model.name + (f" ({', '.join(model.tags)})" if model.tags else ""), model.bytes, model.packed_bytes)
        for model in models
    ]
    rows.append(("total", sum(model.bytes for model in models), sum(model.packed_bytes for model in models)))
    print(f"{'SIZE':>8}  {'PACKED':>8}  NAME")
    for name, size, packed in rows:
        print(f"{format_size(size):>8}  {format_size(packed) if packed else '-':>8}  {printable(name)}")
