"""Transcription beside faster-whisper, in one run: `python benchmarks/transcribe.py SCRIPT.txt`.

espeak-ng speaks the script. Both sides run int8 on the same cores, from the file to its text, and detect the language.
faster-whisper is greedy, and Treadle has its defaults. Needs `pip install faster-whisper`. With `--memory`, it compares
an hour's peak with six minutes' instead.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path

from treadle import LLM
from treadle_engine.backends.select import describe_platform

PEAK = """
import resource, sys, treadle
words = treadle.LLM(sys.argv[1], quantization="int8").transcribe(sys.argv[2]).words
print(len(words), "words,", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, "MiB at the peak")
"""


def word_errors(heard: str, said: str) -> int:
    found, meant = (re.findall(r"[\w']+", text.lower()) for text in (heard, said))
    row = list(range(len(found) + 1))
    for word in meant:
        above, row = row, [row[0] + 1]
        for at, other in enumerate(found):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[-1] + 1))
    return row[-1]


def repeated(recording: Path, times: float, target: Path) -> Path:
    with wave.open(str(recording)) as source, wave.open(str(target), "wb") as output:
        output.setparams(source.getparams())
        sound = source.readframes(source.getnframes())
        for _ in range(round(times)):
            output.writeframes(sound)
    return target


def seconds_of(recording: Path) -> float:
    with wave.open(str(recording)) as file:
        return file.getnframes() / file.getframerate()


def peers(model: str, folder: Path) -> dict[str, Callable[[str], str]]:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    files = ["tokenizer.json", "preprocessor_config.json"]
    converted = TransformersConverter(model, copy_files=files).convert(str(folder / "converted"), quantization="int8")
    whisper = WhisperModel(converted, device="cpu", compute_type="int8", cpu_threads=describe_platform()["threads"])

    def run(mode: WhisperModel | BatchedInferencePipeline, path: str) -> str:
        return "".join(segment.text for segment in mode.transcribe(path, beam_size=1, temperature=0)[0])

    return {
        "faster-whisper, sequential": lambda path: run(whisper, path),
        "faster-whisper, batched": lambda path: run(BatchedInferencePipeline(whisper), path),
    }


def compare(model: str, recording: Path, said: str, rounds: int) -> None:
    llm = LLM(model, quantization="int8", device="cpu")
    sides = {"Treadle": lambda path: llm.transcribe(path).text} | peers(model, recording.parent)
    errors = {name: word_errors(run(str(recording)), said) for name, run in sides.items()}  # also the warm-up
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            start = time.perf_counter()
            run(str(recording))
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"{model}, {seconds_of(recording):.0f} s of speech, {len(said.split())} words")
    for name, median in medians.items():
        print(f"{name:28} {median:6.2f} s {errors[name]:4} words wrong")
    ours = medians.pop("Treadle")
    print(f"{min(medians.values()) / ours:.2f}x the faster mode")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--times", type=int, default=1, help="how often the script is spoken")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        once, long = Path(folder, "once.wav"), Path(folder, "long.wav")
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-f", args.script, "-w", once], check=True)
        if not args.memory:
            said = " ".join([args.script.read_text()] * args.times)
            compare(args.model, repeated(once, args.times, long), said, args.rounds)
            return
        for minutes in (1, 6, 60):  # the first run fills the caches on disk
            repeated(once, max(1, 60 * minutes / seconds_of(once)), long)
            print(f"{seconds_of(long) / 60:.0f} minutes:", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", PEAK, args.model, long], check=True)


if __name__ == "__main__":
    main()
