"""Truncated, empty and oversized files of every kind, read by a process that may have little memory."""

import io
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pillow_heif

from tests.multimodal.image.test_pictures import png_header
from tests.multimodal.samples import movie, pdf, photo, recording, saved, tone

READER = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
from treadle_multimodal import Clip, Sound, load
from treadle_types.errors import MediaError
from treadle_types.media import Media

for name in sys.argv[1:]:
    try:
        loaded = load(Media(name))
        if isinstance(loaded, Sound):
            loaded.samples(16000)
        elif isinstance(loaded, Clip):
            list(loaded.spread(4).frames())
        elif isinstance(loaded, list):
            [page.decode() for page in loaded]
        print(json.dumps("no error"))
    except MediaError as error:
        print(json.dumps(str(error)))
"""


def whole_files():
    large = photo(256, 256)
    files = {kind: saved(large, kind) for kind in ("jpeg", "png", "webp", "avif", "tiff", "gif", "bmp", "pdf")}
    pillow_heif.from_pillow(large).save(heic := io.BytesIO())
    noise = list(np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8))
    sounds = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "ipod": "aac"}
    videos = {"mp4": "libx264", "matroska": "libx264", "webm": "libvpx", "avi": "mpeg4", "flv": "flv"}
    videos |= {"asf": "wmv2", "ivf": "libvpx", "mpegts": "libx264"}
    files |= {kind: recording(tone(8), kind, codec) for kind, codec in sounds.items()}
    files |= {kind: movie(noise, kind, codec) for kind, codec in videos.items()}
    files["m2ts"] = movie(noise, "mpegts", options={"mpegts_m2ts_mode": "1"})
    files["aac"] = recording(tone(8), "adts", "aac")
    animated = saved(large, "GIF", save_all=True, append_images=[photo(256, 256, seed) for seed in (1, 2, 3)])
    return files | {"heic": heic.getvalue(), "text.pdf": pdf(*"abcdefgh"), "animated.gif": animated}


def oversized_files(whole):
    jpeg, bmp, gif = (bytearray(whole[kind]) for kind in ("jpeg", "bmp", "gif"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    struct.pack_into("<ii", bmp, 18, 60000, 60000)
    struct.pack_into("<HH", gif, 6, 60000, 60000)
    sides = [struct.pack("<HHII", tag, 4, 1, side) for side in (256, 60000) for tag in (256, 257)]
    tiff = whole["tiff"].replace(sides[0], sides[2]).replace(sides[1], sides[3])
    scan = whole["pdf"].replace(b"/Width 256\n/Height 256", b"/Width 60000/Height 60000")
    frame = b"YUV4MPEG2 W16200 H16200 F1:1 C420jpeg\nFRAME\n" + bytes(1000)
    pictures = {"png": png_header(60000, 60000), "jpeg": jpeg, "bmp": bmp, "gif": gif, "tiff": tiff, "scan": scan}
    return pictures | {"pdf": pdf(*[""] * 2049), "y4m": frame}


def test_each_gets_an_error_with_its_name_and_the_cause(tmp_path):
    causes = {}

    def write(name, data, cause, size=None):
        (tmp_path / name).write_bytes(data)
        os.truncate(tmp_path / name, size or len(data))  # the rest is a hole, and takes no disk
        causes[name] = cause

    whole = whole_files()
    write("empty", b"", "is empty")
    write("pageless.pdf", pdf(), "it has no pages")
    write("icon", saved(photo(), "ICO"), "of a known format")
    for kind, data in whole.items():
        write(f"whole.{kind}", data, "no error")
        for tenths in (1, 5, 9):
            write(f"cut{tenths}.{kind}", data[: len(data) * tenths // 10 + 1], "truncated")
    for kind, data in oversized_files(whole).items():
        write(f"large.{kind}", data, "the limit of")
    for kind in ("png", "pdf"):
        write(f"long.{kind}", whole[kind], "the limit of", size=1 << 30)
    write("long.txt", b"word " * 2000, "the limit of", size=1 << 30)
    five_hours = 5 * 3600 * 32000
    header = struct.pack(
        "<4sI8sIHHIIHH4sI", b"RIFF", five_hours + 36, b"WAVEfmt ", 16, 1, 1, 16000, 32000, 2, 16, b"data", five_hours
    )
    write("long.wav", header, "the limit of 4 hours", size=five_hours + 44)

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", READER, *causes], cwd=tmp_path, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    said = dict(zip(causes, map(json.loads, done.stdout.splitlines()), strict=True))
    assert {name: text for name, text in said.items() if causes[name] not in text} == {}
    assert all(name in text and "\n" not in text for name, text in said.items() if text != "no error")
