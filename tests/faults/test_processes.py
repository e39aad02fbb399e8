"""A model in a process that is forked, or whose memory `ulimit` bounds."""

import subprocess
import sys

import pytest

from tests.sdk.server.serving import PATIENCE
from tests.tiny import tiny_checkpoint

FORKING = """
import os, signal, sys
from treadle import LLM, ModelError

def answer(llm):
    return llm.generate([5, 6, 7], max_tokens=4, temperature=0).token_ids

def load():
    return LLM(sys.argv[1], quantization=sys.argv[2])

llm = LLM(sys.argv[1], quantization="int8")
expected = answer(llm)
if not (child := os.fork()):
    signal.alarm(int(sys.argv[3]))
    try:
        answer(llm)
    except ModelError as error:
        print(error)
    llm.close()
    print("its own works:", answer(LLM(sys.argv[1], quantization="int8")) == expected, len(answer(load())))
    sys.exit()
assert os.waitpid(child, 0)[1] == 0 and answer(llm) == expected
"""
LIMITED = """
import resource, sys
import psutil
from treadle import LLM, ModelError
import treadle.cores.chat.local, treadle_engine.models.model, treadle_engine.backends.native

used = psutil.Process().memory_info()
limit, taken = (resource.RLIMIT_AS, used.vms) if sys.argv[2] == "-v" else (resource.RLIMIT_DATA, used.data)
resource.setrlimit(limit, (taken + (int(sys.argv[3]) << 20), resource.RLIM_INFINITY))
try:
    print(len(LLM(sys.argv[1]).generate([5, 6, 7], max_tokens=4, ignore_eos=True).token_ids), "tokens")
except ModelError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tiny_checkpoint(folder, num_hidden_layers=2, max_position_embeddings=1 << 17, vocab_size=200_000)
    return folder


def printed(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=6 * PATIENCE)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def test_a_forked_child_is_told_to_load_its_own_model_and_can(folder):
    refusal, own = printed(FORKING, folder, "int4", 3 * PATIENCE).splitlines()
    assert "forked" in refusal and "create the LLM in each worker" in refusal and own == "its own works: True 4"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_the_cache_is_sized_within_ulimit(folder, flag, monkeypatch):
    monkeypatch.setenv("TREADLE_THREADS", "2")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert printed(LIMITED, folder, flag, 2000) == "4 tokens\n"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("flag", "mebibytes"), [("-v", 100), ("-d", 60), ("-d", 2)])
def test_a_ulimit_too_low_for_the_model_is_named(folder, flag, mebibytes):
    assert f"raise `ulimit {flag}`" in printed(LIMITED, folder, flag, mebibytes)
