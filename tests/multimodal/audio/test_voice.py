import numpy as np
import pytest

from tests.sdk.cores.speech.recordings import RATE, arranged, noise, silence, tone
from treadle_multimodal.audio.turns import SpeechStarted, SpeechTurn, TurnDetector
from treadle_multimodal.audio.windows import WindowSplitter

NAMES = ("train", "window", "letter", "spanish")


def windows(samples, piece=1 << 30):
    cutter = WindowSplitter(1500)
    fed = [window for at in range(0, len(samples), piece) for window in cutter.feed(samples[at : at + piece])]
    return [*fed, *cutter.feed(silence(0), last=True)]


def coloured(seconds, slope):
    spectrum = np.fft.rfft(noise(seconds, 1))
    samples = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)), 20 * seconds) ** slope)
    return (0.1 * samples / samples.std()).astype(np.float32)


QUIET = {
    "zeros": lambda: silence(40),
    "offset": lambda: silence(10) + 0.2,
    "dither": lambda: np.round(noise(40, 0.4)) / 32768,
    "hiss": lambda: noise(60, 0.2),
    "pink": lambda: coloured(60, 0.5),
    "rumble": lambda: coloured(60, 1),
    "hum": lambda: tone(20, 60) + noise(20, 1e-4),
    "tone": lambda: np.concatenate([silence(3), tone(5, 350) + tone(5, 440), silence(3)]),
    "fan": lambda: np.concatenate([silence(5), noise(30, 0.05), silence(5)]),
    "clicks": lambda: (np.arange(20 * RATE) % 9001 == 0).astype(np.float32),
    "moment": lambda: noise(0.01, 0.1),
}


@pytest.mark.parametrize("kind", QUIET)
def test_sound_that_is_not_speech_gives_no_window(kind):
    assert windows(QUIET[kind]()) == []


@pytest.mark.parametrize(("gain", "hiss"), [(1, 0), (0.005, 0), (1, 0.06)])
def test_no_speech_is_lost_or_doubled_and_cuts_fall_in_pauses(gain, hiss):
    samples, _ = arranged(*[part for i in range(24) for part in (NAMES[i % 4], 25 if i == 9 else 0.4)])
    found = windows(gain * samples + noise(len(samples) / RATE, hiss))
    places = np.concatenate([window.places for window in found])
    loud = (np.abs(samples[: len(samples) // 320 * 320]).reshape(-1, 320).max(1) > 0.05).nonzero()[0]
    assert (np.diff(places) > 0).all() and np.isin(loud, places).all()
    assert len(places) / 50 < len(samples) / RATE - 23 and max(map(len, found)) <= 1500
    assert all(np.abs(loud - window.places[-1]).min() > 3 for window in found)


def test_windows_and_turns_do_not_depend_on_how_samples_arrive():
    samples, _ = arranged(*[part for i in range(14) for part in (NAMES[i % 4], i % 3 * 1.3)])
    assert [w.places.tolist() for w in windows(samples, 7001)] == [w.places.tolist() for w in windows(samples)]
    whole, pieces = TurnDetector(RATE), TurnDetector(RATE)
    by_piece = [event.start for at in range(0, len(samples), 999) for event in pieces.feed(samples[at : at + 999])]
    assert by_piece == [event.start for event in whole.feed(samples)]


@pytest.mark.parametrize("hiss", [0, 0.01])
def test_turns_hold_their_speech_and_little_else(hiss):
    samples, spans = arranged("train", 1.5, "window", 20, "letter", 3)
    turns = TurnDetector(RATE)
    events = list(turns.feed(samples + noise(len(samples) / RATE, hiss)))
    assert [type(event) for event in events] == [SpeechStarted, SpeechTurn] * 3 and turns.held_seconds < 1
    for turn, (start, end) in zip(events[1::2], spans, strict=True):
        assert start - 0.5 <= turn.start <= start and end - 0.2 < turn.end < end + 0.7


def test_a_turn_that_never_pauses_is_cut_with_nothing_lost():
    samples, _ = arranged(*NAMES * 5)
    turns = TurnDetector(RATE)
    turns.silence = 5
    found = [*(event for event in turns.feed(samples) if isinstance(event, SpeechTurn)), turns.take()]
    assert len(found) > 2 and max(len(turn.samples) for turn in found) <= 30 * RATE
    assert np.array_equal(np.concatenate([turn.samples for turn in found])[: len(samples)], samples)
