"""Whisper's special tokens, and the decoder prompts built from them."""

import logging
import re
from collections.abc import Sequence

import numpy as np

from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError, RequestError

MULTILINGUAL_SIZE = 51865  # the English-only models have one token fewer

log = logging.getLogger("treadle")


class SpeechVocabulary:
    """Whisper's token ids. Text tokens come first, then `end`, and then the other special tokens."""

    def __init__(self, checkpoint: Checkpoint, size: int, positions: int, trust_remote_code: bool = False) -> None:
        if (tokenizer := Tokenizer.load(checkpoint, trust_remote_code)) is None:
            raise ModelError(f"{checkpoint.name} has no tokenizer")
        self.tokenizer, self._model, self._max_prompt = tokenizer, checkpoint.name, max(positions // 2 - 1, 1)
        markers = {text[2:-2]: token for text, token in tokenizer.added.items() if text.startswith("<|")}
        needed = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps")
        for name in needed:
            if not 0 <= markers.get(name, -1) < size:
                raise ModelError(f"the tokenizer of {checkpoint.name} has no <|{name}|> that the model knows")
        self.end, self.start, self._translate, self._transcribe, self._previous, untimed = map(
            markers.__getitem__, needed
        )
        self.no_speech, self._untimed = untimed - 1, untimed

        settings = checkpoint.config | checkpoint.json("generation_config.json")
        self.multilingual = bool(settings.get("is_multilingual", size >= MULTILINGUAL_SIZE))
        languages = {code: token for code, token in markers.items() if self.start < token < self._translate}
        self.languages = dict(sorted(languages.items(), key=lambda item: item[1])) if self.multilingual else {"en": -1}
        if not self.languages or positions < 12:
            raise ModelError(f"{checkpoint.name} has no language tokens, or no room for text")
        listed = settings.get("suppress_tokens")
        symbols = [token for token in listed if token in range(self.end)] if isinstance(listed, list) else []
        self.suppressed = np.array(symbols, np.int64)

    def check(self, language: str | None, translate: bool) -> None:
        if not self.multilingual and (translate or language not in (None, "en")):
            wanted = "translate" if translate else f"transcribe {language!r:.60}"
            raise RequestError(f"{self._model} knows only English, so it cannot {wanted}")
        if language is not None and language not in self.languages:
            raise RequestError(f"{self._model} does not know the language {language!r:.60}")

    def prompt_ids(self, prompt: str) -> list[int]:
        """Return the decoder's first tokens, after which it predicts the language or that there is no speech."""
        if not prompt.strip():
            return [self.start]
        # Cut inside whatever looks like a marker, so that it stays text.
        pieces = re.split(r"(?<=<)(?=\|)", f" {prompt.strip()}")
        ids = [token for piece in pieces for token in self.tokenizer.encode(piece)]
        if len(ids) > self._max_prompt:
            log.warning("the prompt has %d tokens, and the model reads only the last %d", len(ids), self._max_prompt)
        return [self._previous, *ids[-self._max_prompt :], self.start]

    def task(self, language: str, translate: bool) -> Sequence[int]:
        """Return the tokens that follow `prompt_ids`: the language, the task, and no timestamps."""
        if not self.multilingual:
            return (self._untimed,)
        return self.languages[language], self._translate if translate else self._transcribe, self._untimed
