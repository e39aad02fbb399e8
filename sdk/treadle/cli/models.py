"""Which model a command loads, and how."""

import sys
from argparse import Namespace
from collections.abc import Collection
from typing import Any

from treadle.cli.console import notice
from treadle.cli.inputs import POLICY
from treadle.cluster.shares import Share, share
from treadle.cores.default_models import PICTURE_MODEL, SPEECH_MODEL, TEXT_MODEL, VIDEO_MODEL, default_quantization
from treadle.cores.loading import open_core
from treadle.types.job import Core
from treadle.types.options import LoadOptions

DEFAULTS = {"text": TEXT_MODEL, "picture": PICTURE_MODEL, "video": VIDEO_MODEL}


def load_options(args: Namespace, default_model: bool = False) -> dict[str, Any]:
    options = {name: value for name, value in vars(args).items() if name in LoadOptions.__annotations__}
    options |= {name: None for name in ("quantization", "transcriber") if options.get(name) == "none"}
    chosen = "quantization" in options or "base_url" in options
    if default_model and not chosen and (quantization := default_quantization(options.get("device", "auto"))):
        options["quantization"] = quantization
    return options


def model_name(args: Namespace, kinds: Collection[str]) -> str:
    """A default model takes all of these kinds of file."""
    chosen: str | None = args.model
    widest = next((kind for kind in ("video", "picture") if kind in kinds), "text")
    return chosen if chosen is not None else DEFAULTS[widest]


def load(args: Namespace, name: str, for_sound: bool = False) -> Core:
    if sys.stderr.isatty():
        notice(f"loading {name}")
    options = load_options(args, default_model=args.model is None)
    if for_sound and not options.keys() & {"transcriber", "base_url"} and not (args.model and _hears(name, options)):
        options["transcriber"] = SPEECH_MODEL
    return open_core(name, media_policy=POLICY, **options)


def share_for(args: Namespace, is_local: bool) -> Share:
    """What each copy of the model takes of the Ray cluster."""
    most = getattr(args, "max_replicas", None) or args.replicas
    return share(load_options(args), most, args.replica_cpus, args.replica_gpus, must_fit=is_local)


def _hears(name: str, options: dict[str, Any]) -> bool:
    from treadle_engine.weights.checkpoint import Checkpoint
    from treadle_multimodal import preprocessor_for

    preprocessor = preprocessor_for(Checkpoint.open(name, options.get("revision")).json)
    return bool(preprocessor and preprocessor.audio_placeholder)
