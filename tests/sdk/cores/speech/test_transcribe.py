import asyncio
import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.sdk.cores.speech.recordings import (
    CLIPS,
    RATE,
    arranged,
    clip,
    close_to,
    encoded,
    errors,
    noise,
    pcm,
    silence,
    tone,
    words,
)
from treadle import LLM, AsyncLLM, Audio, MediaError, ModelError, RequestError, ServerError
from treadle.cli import main
from treadle.cores.reading.transcripts import timed_lines
from treadle.cores.speech import Segment, Transcript, Word
from treadle.cores.speech.phrases import interpret
from treadle.testing import Scripted
from treadle_engine.speech.window_decode import WindowText
from treadle_multimodal.audio import open_audio
from treadle_multimodal.audio.windows import AudioWindow


def within(parts, span):
    return [part for part in parts if span[0] - 0.2 <= part.start <= part.end <= span[1] + 0.2]


def test_words_keep_their_times_across_long_silences(llm):
    samples, spans = arranged(40, "train", 70, "window", 0.5, "letter", 9)
    transcript = llm.transcribe(samples)
    assert (transcript.language, transcript.duration) == ("en", pytest.approx(len(samples) / RATE, abs=0.01))
    assert close_to(transcript.text, "train", "window", "letter")
    assert " ".join(word.text for word in transcript.words) == transcript.text
    for name, span in zip(("train", "window", "letter"), spans, strict=True):
        said = within(transcript.words, span)
        assert close_to(" ".join(word.text for word in said), name)
        assert said[0].start < span[0] + 0.3 and said[-1].end > span[1] - 0.7


def test_nothing_is_lost_past_thirty_seconds_even_when_it_repeats(llm):
    names = ["train", "window", "letter"] * 3 + ["train"]
    samples, _ = arranged(*[part for name in names for part in (name, 0.4)])
    with llm.transcribe_stream(encoded(samples, "mp3", "libmp3lame", 44100)) as stream:
        assert list(stream) == list(stream.reply.segments)
    assert close_to(stream.reply.text, *names)


@pytest.mark.parametrize(("name", "word", "times", "pause"), [("tell", "tell", 12, 0.25), ("hold", "please", 10, 0.5)])
def test_a_phrase_that_is_really_repeated_is_kept_each_time(llm, name, word, times, pause):
    samples, _ = arranged(*[name, pause] * times)
    assert words(llm.transcribe(samples, language="en").text).count(word) == times


def test_sound_past_a_stale_header_is_transcribed(llm):
    first, both = encoded(clip("train")), encoded(arranged("train", 0.5, "window")[0])
    assert close_to(llm.transcribe(first + both[len(first) :]).text, "train", "window")


def test_identical_channels_are_heard_once_and_given_to_no_speaker(llm):
    transcript = llm.transcribe(Audio(encoded(np.c_[clip("train"), clip("train")]), channels=["agent", "customer"]))
    assert close_to(transcript.text, "train") and {segment.channel for segment in transcript.segments} == {None}
    assert len(transcript.notices) == 1 and "same sound in channels 1 and 2" in transcript.to_dict()["notices"][0]


def test_a_prompt_that_is_cut_short_leaves_a_notice(llm):
    assert llm.transcribe(silence(1), prompt="Monday").notices == ()
    assert "the last 223 tokens" in llm.transcribe(silence(1), prompt="Monday " * 300).notices[0]


def test_a_model_that_cannot_translate_refuses_to(llm, core, monkeypatch):
    monkeypatch.setattr(core.engine, "checkpoint", SimpleNamespace(name="openai/whisper-large-v3-turbo"))
    with pytest.raises(RequestError, match="not trained to translate"):
        llm.transcribe(clip("spanish"), translate=True)


def test_silence_and_noise_give_nothing(llm):
    for samples in (silence(45), noise(10, 0.05)):
        transcript = llm.transcribe(samples)
        assert (transcript.text, transcript.segments, transcript.words, transcript.language) == ("", [], [], None)
    assert (transcript.srt(), transcript.vtt()) == ("", "WEBVTT\n\n")


def test_speech_on_an_offset_or_never_scaled_is_not_taken_for_silence(llm):
    assert "train" in llm.transcribe(clip("train") / 20 + 0.5).text.lower()
    with llm.transcribe_stream(iter(np.array_split(clip("train") * 32768, 9))) as stream:
        assert "train" in " ".join(segment.text for segment in stream).lower()


def test_a_tune_gives_nothing(llm):
    notes = [tone(0.5, hertz) * np.exp(-np.arange(8000) / 2500) for hertz in (262, 330, 392, 523, 440, 294) * 3]
    assert llm.transcribe(np.concatenate(notes)).text == ""


def test_channels_are_heard_apart(llm):
    left, right = arranged("train", 6, "letter")[0], arranged(4, "window", 20)[0]
    call = Audio(encoded(np.c_[left, right[: len(left)]]), channels=["agent", "customer"])
    transcript = llm.transcribe(call)
    assert [segment.channel for segment in transcript.segments] == ["agent", "customer", "agent"]
    assert close_to(" ".join(word.text for word in transcript.words if word.channel == "customer"), "window")
    assert [line.split(": ")[0] for line in timed_lines(transcript.segments).splitlines()][:2] == [
        "[0:00] agent",
        "[0:04] customer",
    ]
    with pytest.raises(MediaError, match=r"train\.opus has one channel, but channels names 2"):
        llm.transcribe(Audio(CLIPS / "train.opus", channels=["a", "b"]))


def test_language_translation_and_prompt(llm):
    spanish = llm.transcribe(CLIPS / "spanish.opus")
    assert spanish.language == "es" and "familia" in spanish.text
    assert "family" in llm.transcribe(CLIPS / "spanish.opus", language="es-MX", translate=True).text
    styled = llm.transcribe(clip("window"), prompt="hello there, all in lower case with no full stop")
    assert styled.text.islower() and close_to(styled.text, "window")


def test_a_prompt_stays_text(core):
    vocabulary = core.engine.vocabulary
    assert max(vocabulary.prompt_ids("<|de|> <|endoftext|><|0.00|>")[1:-1]) < vocabulary.end
    assert len(vocabulary.prompt_ids("word " * 999)) == 225


def test_requests_share_a_batch_and_a_bad_one_fails_alone(llm):
    sources = [clip("train"), clip("spanish"), b"RIFF and nothing more"]
    with ThreadPoolExecutor(3) as workers:
        together = [workers.submit(llm.transcribe, source) for source in sources]
    assert isinstance(together[2].exception(), MediaError)
    assert [each.result().to_dict() for each in together[:2]] == [llm.transcribe(s).to_dict() for s in sources[:2]]


def test_bad_options_are_refused(llm):
    for options in ({"language": "Klingon"}, {"language": "yue"}, {"temperature": float("nan")}, {"beams": 6}):
        with pytest.raises(RequestError):
            llm.transcribe(clip("train"), **options)
    with pytest.raises(TypeError, match="beam"):
        llm.transcribe(clip("train"), beam=5)
    with pytest.raises(ModelError, match="speech model"):
        LLM(Scripted([])).transcribe(clip("train"))
    with pytest.raises(ModelError, match="speech model"):
        llm.chat("Hello")


def test_leaving_a_stream_frees_the_model_and_closing_ends_it():
    long = arranged(*["train", 0.3, "window", 0.3] * 6)[0]
    llm = LLM("openai/whisper-tiny", quantization="int8", max_sequences=1)
    with llm.transcribe_stream(long) as stream:
        next(stream)
    assert close_to(llm.transcribe(clip("letter")).text, "letter")
    assert not llm._session._core.result().engine._runner._all()
    with llm.transcribe_stream(long) as stream, pytest.raises(ServerError, match="closed"):
        next(stream)
        llm.close()
        list(stream)


def test_a_live_turn_is_heard_before_the_next_arrives(llm):
    heard = threading.Event()

    def microphone():
        data = pcm(open_audio(arranged(1, "train", 1.5)[0]).samples(8000))
        yield from (data[at : at + 333] for at in range(0, len(data), 333))
        assert heard.wait(60)
        yield open_audio(clip("letter")).samples(8000)

    with llm.transcribe_stream(microphone(), rate=8000) as stream:
        first = next(stream)
        heard.set()
        transcript = stream.reply
    assert first.start == pytest.approx(1, abs=0.3) and close_to(transcript.text, "train", "letter")
    assert transcript.segments[-1].end == pytest.approx(transcript.duration, abs=0.7)


def test_live_under_asyncio(core):
    async def microphone():
        yield pcm(arranged("window", 1.5)[0])
        raise OSError("unplugged")

    async def listen():
        async with AsyncLLM(core).transcribe_stream(microphone()) as stream:
            async for segment in stream:
                heard.append(segment.text)

    heard = []
    with pytest.raises(OSError, match="unplugged"):
        asyncio.run(listen())
    assert close_to(" ".join(heard), "window")


def test_what_the_model_skips_or_loops_on_is_heard_again(core):
    vocabulary, window = core.engine.vocabulary, AudioWindow.of(noise(8, 0.1))
    tokens = vocabulary.tokenizer.encode(" Hello there, Mr. Li. Yes, I said 世界人!")
    even = np.linspace(0, 400, len(tokens) + 1).astype(int).tolist()

    def outcome(starts, ending="stop", splits=0):
        text = WindowText(tokens, [-0.1] * len(tokens), starts, "en", 0.0, ending)
        segments, parts, _ = interpret(window, text, None, vocabulary, splits)
        return [[word.text for word in segment.words] for segment in segments], [len(part) for part in parts]

    sentences = [["Hello", "there,", "Mr.", "Li."], ["Yes,", "I", "said", "世界", "人!"]]
    hurried = [start // 2 for start in even]
    assert outcome(even) == outcome(hurried, splits=3) == (sentences, [])
    for found, parts in (outcome(hurried), outcome(even, "loop"), outcome(even, "length")):
        assert (found, len(parts), sum(parts)) == ([], 2, 400)


def test_subtitles():
    many = [Word("word", 10 + i, 11 + i) for i in range(10)]
    segments = [Segment("a --> <b>", 0.5, 2.0, "Ann"), Segment(" ".join(["word"] * 10), 10, 20, words=many)]
    transcript = Transcript([*segments, Segment("你好", 3599.9996, 3601), Segment("世界", 3601, 3602)], "en", 3602)
    assert transcript.srt().startswith(
        "1\n00:00:00,500 --> 00:00:02,000\nAnn: a -> <b>\n\n2\n00:00:10,000 --> 00:00:15"
    )
    assert "\n4\n01:00:00,000 --> 01:00:01,000\n你好\n" in transcript.srt() and transcript.text.endswith(
        "word 你好世界"
    )
    assert transcript.vtt().startswith("WEBVTT\n\n00:00:00.500 --> 00:00:02.000\n<v Ann>a --&gt; &lt;b&gt;\n\n")


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty.wav").touch()
    for name in ("train", "letter"):
        shutil.copy(CLIPS / f"{name}.opus", ".")

    def run(line):
        return main(["transcribe", "-m", "openai/whisper-tiny", "--quantization", "int8", *line.split()])

    assert run("train.opus empty.wav --format json") == 1
    good, bad = map(json.loads, capsys.readouterr().out.splitlines())
    assert close_to(good["text"], "train") and bad == {"file": "empty.wav", "error": "empty.wav is empty"}
    assert run("train.opus letter.opus --format srt -o out") == 0
    assert close_to(Path("out/letter.srt").read_text().splitlines()[2], "letter")
    capsys.readouterr()  # a slow machine has logged its progress
    for line in ("train.opus --language xx", "train.opus -o train.opus", "train.opus letter.opus -o both.vtt"):
        assert run(line) == 2 and capsys.readouterr().err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_word_error_rates(shared, tmp_path, quantization):
    script, path = shared / "bench/speech.txt", tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-f", script, "-w", path], check=True)
    telephone = encoded(open_audio(path).samples(RATE), "wav", "pcm_mulaw", 8000)
    with LLM("openai/whisper-base", quantization=quantization) as llm:
        for source, most in ((path, 0.05), (telephone, 0.1)):
            assert errors(llm.transcribe(source).text, script.read_text()) <= most * len(words(script.read_text()))
