import os
from dataclasses import replace
from importlib.util import find_spec

import pytest

from treadle_engine.generation.tokens import grammar_threads


@pytest.fixture(autouse=True)
def steps_that_follow_no_clock(monkeypatch):
    """A grammar that seems slow on a busy machine would change which sequences share a step."""
    monkeypatch.setattr(grammar_threads, "SLOW_SECONDS", float("inf"))


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its language anew at each inner call, and computes overflow checks that it drops."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_a_launch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def fresh_launch(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once_a_launch)
        patch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield
