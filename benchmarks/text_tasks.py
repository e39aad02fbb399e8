"""Token classification and T5 beside transformers: texts a second, and the share of answers that are the same.

python benchmarks/text_tasks.py [--texts N] [--rounds N]

Each side runs in a process of its own, with every core. transformers runs in float32, on texts sorted by length, and
gets its best of four batch sizes. Decoding is greedy. The texts are made from templates, and none is repeated.
The last column shows what 8 bits allow: it is transformers again, with only its weights rounded, in groups of 32.
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

TAGGER, T5 = "dslim/bert-base-NER", "google/flan-t5-small"
BATCH_SIZES = (8, 32, 64, 128)
MAX_TOKENS = 48
PARTS = {
    "person": "Maria Lopez|John Carter|Aiko Tanaka|Peter Novak|Fatima Khan|Lars Nilsson|Grace Okafor|Tom Weber",
    "firm": "Siemens|Toyota|the Red Cross|Air France|Nokia|the World Bank|Oxford University|Unilever",
    "place": "Lisbon|New York|Kenya|Osaka|Brazil|Hamburg|Cape Town|Norway",
    "day": "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday",
    "thing": "the contract|a new offer|the last invoice|two reports|the spare parts|an old map",
}
SENTENCES = (
    "{person} sent {thing} to {firm} in {place} on {day}.",
    "On {day}, {firm} asked {person} to bring {thing} to {place}.",
    "{person}, who works for {firm}, found {thing} in {place} last {day} and took it home.",
    "After a long meeting in {place} on {day}, {person} said that {firm} had lost {thing}.",
)
QUESTIONS = ("Who is named?", "Where did it happen?", "On which day was it?", "Which organization is named?")
Call = Callable[[list[str]], list[Any]]


def workloads(count: int) -> dict[str, list[str]]:
    rng, sentences = random.Random(0), dict[str, None]()
    while len(sentences) < count:
        parts = {name: rng.choice(values.split("|")) for name, values in PARTS.items()}
        sentences[rng.choice(SENTENCES).format(**parts)] = None
    return {
        "spans": list(sentences),
        "T5, questions": [f"{text} {rng.choice(QUESTIONS)}" for text in sentences],
        "T5, translation": [f"translate English to German: {text}" for text in sentences],
    }


def ours(task: str, quantization: str | None) -> Iterator[Call]:
    import asyncio

    from treadle import LLM, AsyncLLM

    async def generate(texts: list[str]) -> list[str]:
        replies = await asyncio.gather(*(writer.generate(text, max_tokens=MAX_TOKENS) for text in texts))
        return [reply.text.strip() for reply in replies]

    def tag(texts: list[str]) -> list[Any]:
        return [[(one.label, one.start, one.end) for one in spans] for spans in tagger.classify(texts, per_token=True)]

    if task == "spans":
        with LLM(TAGGER, quantization=quantization) as tagger:
            yield tag
    else:  # each round loads it anew, so that no prompt is in the cache
        writer = AsyncLLM(T5, quantization=quantization)
        yield lambda texts: asyncio.run(generate(texts))
        asyncio.run(writer.close())


def round_weights(model: Any) -> None:
    import torch

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name not in ("lm_head", "classifier"):
            groups = layer.weight.data.unflatten(1, (-1, 32))
            scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            layer.weight.data = ((groups / scales).round() * scales).flatten(1)


def theirs(task: str, is_rounded: bool = False) -> Iterator[Call]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

    def tag(texts: list[str], size: int) -> list[Any]:
        found = tagger(texts, batch_size=size)
        return [[(one["entity_group"], one["start"], one["end"]) for one in spans] for spans in found]

    def generate(texts: list[str], size: int) -> list[str]:
        answers = []
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], padding=True, return_tensors="pt")
            ids = model.generate(**batch, max_new_tokens=MAX_TOKENS)
            answers += tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [answer.strip() for answer in answers]

    if task == "spans":
        tagger = pipeline("token-classification", TAGGER, aggregation_strategy="first")
    else:
        model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(T5), AutoTokenizer.from_pretrained(T5)
    if is_rounded:
        round_weights(tagger.model if task == "spans" else model)
    sizes = BATCH_SIZES[-1:] if is_rounded else BATCH_SIZES
    return (partial(tag if task == "spans" else generate, size=size) for size in sizes)


def measure(load: Callable[[str], Iterator[Call]], count: int, rounds: int) -> list[tuple[float, list[Any]]]:
    """For each workload, the best rate and the answers."""
    measured = []
    for task, texts in workloads(count).items():
        best = 0.0
        for call in (call for _ in range(rounds) for call in load(task)):
            call([f"Warm up {number}." for number in range(4)])
            start = time.perf_counter()
            answers = call(sorted(texts, key=len))
            best = max(best, count / (time.perf_counter() - start))
        measured.append((best, answers))
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        sides = [theirs, partial(ours, quantization=None), partial(ours, quantization="int8")]
        sides.append(partial(theirs, is_rounded=True))
        columns = list(pool.map(partial(measure, count=args.texts, rounds=args.rounds), sides))
    print("| Texts a second | transformers | Treadle | Same | Treadle int8 | Same | transformers rounded | Same |")
    print("|---|" + "--:|" * 7)
    for task, (base, expected), *own in zip(workloads(0), *columns, strict=True):
        cells = [task, f"{base:.0f}"]
        for rate, answers in own:
            same = sum(one == other for one, other in zip(answers, expected, strict=True)) / args.texts
            cells += [f"{rate:.0f} ({rate / base:.1f}×)", f"{same:.1%}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
