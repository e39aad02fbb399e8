"""Loads the model of a command."""

import sys
from argparse import Namespace
from typing import Any

from treadle.cli.console import notice
from treadle.cli.inputs import POLICY
from treadle.cores.default_models import SPEECH_MODEL
from treadle.cores.loading import open_core
from treadle.flags.loading import load_options
from treadle.types.job import Core


def load(args: Namespace, name: str, for_sound: bool = False) -> Core:
    """Load a model with the flags' options. With `for_sound`, one that takes no audio gets a transcriber."""
    if sys.stderr.isatty():
        notice(f"loading {name}")
    options = load_options(args, default_model=args.model is None)
    is_decided = "transcriber" in options or "base_url" in options
    if for_sound and not is_decided and not (args.model and _accepts_audio(name, options)):
        options["transcriber"] = SPEECH_MODEL
    return open_core(name, media_policy=POLICY, **options)


def _accepts_audio(name: str, options: dict[str, Any]) -> bool:
    from treadle_engine import Checkpoint
    from treadle_multimodal import preprocessor_for

    preprocessor = preprocessor_for(Checkpoint.open(name, options.get("revision")).json)
    return bool(preprocessor and preprocessor.audio_placeholder)
