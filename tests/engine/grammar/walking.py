"""Drive a constraint as the step loop does."""

import numpy as np

from treadle.structured.grammar import _schema_text
from treadle_engine import schema_validator, spell_checked
from treadle_engine.grammar.limits import GrammarLimits
from treadle_engine.grammar.program import compile_grammar
from treadle_engine.grammar.vocabulary import SPECIAL, byte_vocabulary


def program_of(node, matcher=None, vocabulary=None):
    return compile_grammar(node, vocabulary or byte_vocabulary(), GrammarLimits(seconds=60), matcher)


def validator(schema):
    """The final validation: a function that gives a one-line complaint about a value, or None if it is valid."""
    return schema_validator(_schema_text(spell_checked(schema)), GrammarLimits())


def allowed(constraint, vocabulary):
    mask = np.full(vocabulary.words, -1, np.int32)
    constraint.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def takes(program, tokens):
    """Whether these tokens, or the bytes of this text, are allowed and may end there."""
    constraint, vocabulary = program.start(), program.memo.vocabulary
    tokens = tokens.encode() if isinstance(tokens, str) else tokens
    return all(map(constraint.accept, tokens)) and bool(vocabulary.eos_ids & set(allowed(constraint, vocabulary)))


def wander(program, rng, steps=400):
    """A random text that the byte matcher allows, or None if it ran on too long. Meeting a dead end fails."""
    constraint, vocabulary, text = program.start(), program.memo.vocabulary, b""
    for _ in range(steps):
        options = allowed(constraint, vocabulary).tolist()
        assert options, f"dead end after {text!r}"
        likely = [token for token in options if token in b'"]},abc019\xff']
        token = rng.choice(likely if likely and rng.random() < 0.7 else options)
        if token in vocabulary.eos_ids:
            return text.decode()
        assert constraint.accept(token)
        text += vocabulary.spellings[token].removeprefix(SPECIAL)
    return None
