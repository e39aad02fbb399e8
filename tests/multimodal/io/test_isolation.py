"""Decoding in subprocesses, as the server does it."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.multimodal.samples import movie, pdf, photo, recording, saved, tone
from treadle_multimodal import Clip, MediaPolicy, Sound, load
from treadle_multimodal.io import isolation
from treadle_multimodal.io.isolation import run_decoder
from treadle_types.errors import MediaError
from treadle_types.media import Media

ISOLATED = MediaPolicy(isolated=True)


def process_id():
    yield os.getpid()


def worker():
    (found,) = run_decoder(ISOLATED, "a.png", process_id)
    return found


def pixels(data, policy):
    loaded = load(Media(data), policy)
    if isinstance(loaded, Sound):
        return loaded.samples(16000)
    return np.stack(list(loaded.frames()) if isinstance(loaded, Clip) else [page.decode() for page in loaded])


def test_every_kind_decodes_as_it_does_in_this_process():
    for data in (saved(photo()), pdf("One", "Two"), movie(5), recording(tone())):
        assert np.array_equal(pixels(data, ISOLATED), pixels(data, MediaPolicy()))


def test_a_bad_file_is_named_and_its_worker_is_kept():
    before = worker()
    with pytest.raises(MediaError, match="the given bytes is a damaged or truncated PNG"):
        pixels(saved(photo())[:-200], ISOLATED)
    assert worker() == before != os.getpid()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((signal.raise_signal, signal.SIGKILL), "crashed its decoder"),
        ((time.sleep, 60), "longer to decode than the limit of 0.5 s"),
    ],
)
def test_a_crash_or_a_hang_fails_alone_and_the_worker_is_replaced(call, cause):
    other = run_decoder(ISOLATED, "b.png", range, 3)
    assert next(other) == 0
    doomed = worker()
    with pytest.raises(MediaError, match=f"a.png .*{cause}"):
        list(run_decoder(MediaPolicy(isolated=True, decode_timeout=0.5), "a.png", *call))
    assert list(other) == [1, 2] and worker() != doomed
    with pytest.raises(ProcessLookupError):
        os.kill(doomed, 0)


def test_a_worker_that_died_while_idle_costs_no_request():
    doomed = worker()
    isolation._idle[-1].process.kill()
    isolation._idle[-1].process.wait()
    assert worker() != doomed


def test_a_worker_cannot_take_all_the_memory():
    with pytest.raises(MediaError, match=r"cannot decode a\.png: MemoryError"):
        list(run_decoder(MediaPolicy(isolated=True, max_pixels=1, max_bytes=1), "a.png", bytes, 2 << 30))


def test_a_program_needs_no_main_guard(tmp_path):
    (tmp_path / "a.png").write_bytes(saved(photo()))
    (tmp_path / "program.py").write_text(
        "from treadle_multimodal import MediaPolicy, load\nfrom treadle_types.media import Media\n"
        "print(load(Media('a.png'), MediaPolicy(isolated=True))[0].decode().size)"
    )
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(64, 48)\n", "")
