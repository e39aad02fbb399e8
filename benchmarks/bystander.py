"""How long a short request takes beside one heavy request, against its time alone.

python benchmarks/bystander.py [--model NAME] [--repeats 9] [--parts engine,fallback,bodies]

The short request asks for 1 token, and for 32. `engine` and `fallback` run in this process, on our layers and through
transformers. `bodies` goes through a server, to which another client sends one large body after another.
"""

import argparse
import json
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue
from urllib.parse import urlsplit

from stalls import HELLO, post
from yardstick import served

from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineRequest, SamplingParams
from treadle_types.grammar import GrammarText

LONG = {"max_tokens": 2000, "ignore_eos": True, "seed": 0}
HEAVY = {
    "n=128": ({"n": 128}, None),
    "an ambiguous Lark grammar": ({}, GrammarText("start: s\ns: s s | /[a-z ]/", "lark")),
    "an ambiguous EBNF grammar": ({}, GrammarText("root ::= s\ns ::= s s | [a-z ]", "ebnf")),
}
HEAD_START_SECONDS = 3
SHORT_TOKENS = (1, 32)


def submit(engine, text, sampling, grammar=None):
    outputs = SimpleQueue()
    request = EngineRequest(engine.tokenizer.encode(text), SamplingParams(**sampling), grammar=grammar)
    return engine.submit(request, outputs.put), outputs


def ask_engine(engine, tokens):
    _, outputs = submit(engine, "Once upon a time", {"max_tokens": tokens, "ignore_eos": True, "seed": 0})
    while not (output := outputs.get()).finish_reason:
        if output.error:
            raise output.error


def ask_server(address, tokens):
    response = post(address, json.dumps(HELLO | {"max_tokens": tokens, "ignore_eos": True}))
    text = response.read()
    assert response.status == 200, text


@contextmanager
def generating(engine, sampling, grammar):
    heavy, outputs = submit(engine, "the story begins", LONG | sampling, grammar)
    if error := outputs.get().error:
        raise error
    time.sleep(HEAD_START_SECONDS)
    yield
    heavy.cancel()


@contextmanager
def posting(address, data):
    def work():
        while not done.is_set():
            post(address, data).read()

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(work)
        try:
            yield
        finally:
            done.set()
        sent.result()


def compare(name, ask, heavy, repeats):
    def seconds(tokens):
        time.sleep(random.uniform(0, 0.3))  # so that it arrives at any point of the other's work
        began = time.perf_counter()
        ask(tokens)
        return time.perf_counter() - began

    ask(1)
    alone = {tokens: statistics.median(seconds(tokens) for _ in range(repeats)) for tokens in SHORT_TOKENS}
    with heavy:
        for tokens, usual in alone.items():
            ratios = [seconds(tokens) / usual for _ in range(repeats)]
            figures = {"alone_s": usual, "ratio": statistics.median(ratios), "worst_ratio": max(ratios)}
            figures = {key: round(value, 3) for key, value in figures.items()}
            print(json.dumps({"beside": name, "tokens": tokens} | figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--parts", default="engine,fallback,bodies")
    args = parser.parse_args()
    for part, options in {"engine": {"quantization": "int8"}, "fallback": {"fallback": True}}.items():
        if part in args.parts:
            with closing(Engine(args.model, EngineOptions(**options))) as engine:
                for name, heavy in HEAVY.items():
                    compare(f"{name} ({part})", partial(ask_engine, engine), generating(engine, *heavy), args.repeats)
    if "bodies" in args.parts:
        bodies = {
            "300,000 messages": {"messages": HELLO["messages"] * 300_000},
            "a million arrays": {"metadata": [[n] for n in range(1_000_000)]},
        }
        bodies = {name: json.dumps(HELLO | body).encode() for name, body in bodies.items()}
        command = [sys.executable, "-m", "treadle", "serve", args.model, "--quantization", "int8", "--port", "{port}"]
        with served(command) as (url, _):
            address = urlsplit(url).hostname, urlsplit(url).port
            for name, data in bodies.items():
                compare(name, partial(ask_server, address), posting(address, data), args.repeats)


if __name__ == "__main__":
    main()
