"""Times prompt rendering: `python benchmarks/render.py`. Needs tokenizers and templates, and no weights."""

import contextlib
import io
import statistics
import time
from collections.abc import Sequence

import numpy as np
import PIL.Image

from treadle.render import Renderer
from treadle.types.request import Conversation, PastCall, Turn
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ContextLengthError
from treadle_types.media import Image

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A city's weather.", "parameters": CITY}}]


def renderer(model: str) -> Renderer:
    checkpoint = Checkpoint.open(model)
    context = checkpoint.config.get("text_config", checkpoint.config)["max_position_embeddings"]
    return Renderer(checkpoint, Tokenizer.load(checkpoint), max_context=context)


def report(label: str, renderer: Renderer, conversations: Sequence[Conversation]) -> None:
    times = []
    for conversation in conversations:
        start = time.perf_counter()
        with contextlib.suppress(ContextLengthError):
            renderer.render(conversation)
        times.append(time.perf_counter() - start)
    print(f"{label:<52}{statistics.median(times) * 1e3:8.2f} ms")


def agent(steps: int) -> Conversation:
    turns = [Turn("user", ["Find a warm city."])]
    for step in map(str, range(steps)):
        turns.append(Turn("assistant", calls=[PastCall(step, "weather", {"city": "Oslo"})]))
        turns.append(Turn("tool", ["Cold."], call_id=step))
    return Conversation(turns, TOOLS)


def main() -> None:
    text, vision = renderer("HuggingFaceTB/SmolLM3-3B"), renderer("HuggingFaceTB/SmolVLM-256M-Instruct")
    chat = Conversation([Turn("system", ["Be brief."]), Turn("user", ["What is the capital of Norway?"])])
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), np.uint8)).save(file, "JPEG")
    picture = Conversation([Turn("user", [Image(file.getvalue()), "What is this?"])])
    report("SmolLM3, a short chat", text, [chat] * 200)
    report("SmolLM3, a new step of an agent (steps 10 to 30)", text, [agent(steps) for steps in range(10, 31)])
    report("SmolLM3, refusing 100 MB of text", text, [Conversation([Turn("user", ["some words " * 9_090_909])])] * 3)
    report(f"SmolVLM, a {file.tell() / 1e6:.1f} MB picture that was seen before", vision, [picture] * 50)


if __name__ == "__main__":
    main()
