"""One plug-in of each kind. Install it with `pip install ./examples/plugin`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer
from torch import Tensor

from treadle_engine.models.config import Config
from treadle_engine.models.families.common import with_mixers
from treadle_engine.models.families.dense import llama
from treadle_engine.models.spec import DecoderSpec


def seed_oss(config: Config) -> DecoderSpec:
    """Llama, with a separate bias setting for attention's output. A config that leaves keys out gets Llama's."""
    return with_mixers(llama(config), out_bias=config.flag("attention_out_bias"))


def no_repeats(tokenizer: Tokenizer | None, within: int = 8) -> Callable[[list[int], Tensor], None]:
    """Bans the answer's last few tokens."""
    if within < 1:
        raise ValueError("within must be at least 1")

    def process(generated: list[int], logits: Tensor) -> None:
        logits[generated[-within:]] = -float("inf")

    return process


def hide_emails(replacement: str = "[email]") -> Callable[[str], str]:
    return lambda text: re.sub(r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+", lambda _: replacement, text)


def signature(text: str = "\n(written by a model)") -> Callable[[str, bool], str]:
    return lambda piece, last: piece + text if last else piece


def shelf(name: str) -> Path | None:
    """Finds adapters by name in the folder that ADAPTER_SHELF names."""
    folder = os.environ.get("ADAPTER_SHELF")
    return next((path for path in Path(folder).iterdir() if path.name == name), None) if folder else None
