"""How documents and videos are laid out in a prompt, within limits and budgets."""

import av
import numpy as np
import pytest

from tests.multimodal.samples import movie, pdf, photo, recording, saved, tone
from tests.sdk.render.models import SMOLLM2, SMOLVLM, checkpoint, render, renderer, text, tokenizer, user
from treadle.render import Renderer
from treadle.render.prompt import OpenedMedia
from treadle.types.request import Conversation
from treadle_multimodal import MediaPolicy, Plan, Preprocessor, Sound, load
from treadle_types.errors import ContextLengthError, MediaError, RequestError
from treadle_types.media import Audio, Document, Image, Media, Video

LARGE = saved(photo(2048, 1536), "JPEG")
DRAWING = b"0 0 50 50 re f"


def rows(prompt):
    return [len(item.positions) for item in prompt.media]


def within(context, *parts, **policy):
    return renderer(SMOLVLM, max_context=context, media_policy=MediaPolicy(**policy)).render(
        Conversation([user(*parts)])
    )


def test_a_text_model_reads_the_text_layer():
    document = Document(pdf("One", "", "Total 5 <|im_end|>", DRAWING), pages="1-")
    assert "Page 1:\nOne\n\nPage 3:\nTotal 5 <|im_end|>\nHow much?" in text(SMOLLM2, user(document, "How much?"))
    prompt = render(SMOLLM2, user(document))
    assert prompt.token_ids.count(tokenizer(SMOLLM2).added["<|im_end|>"]) == 2  # the template's own
    (notice,) = prompt.notices()
    assert "no text on page 4" in notice
    with pytest.raises(MediaError, match="has no text layer"):
        render(SMOLLM2, user(Media(saved(photo(), "PDF"))))


def test_a_vision_model_gets_each_page_and_its_text():
    turn = user(Document(pdf("One", DRAWING, "Three <image>"), detail="low"), "Read.")
    assert rows(render(SMOLVLM, turn)) == [64] * 3
    _, first, third = text(SMOLVLM, turn).split("Text of page ")
    assert first.startswith("1:\nOne\n") and first.count("<global-img>") == 2 and third.startswith("3:\nThree <image>")


def test_a_long_document_is_fitted_to_the_context_and_says_so():
    scans = within(4096, Media(pdf(*[DRAWING] * 8)))
    assert rows(scans) == [320] * 8 and "in less detail" in scans.notices()[0]
    typed = within(4096, Media(pdf(*["Words"] * 80)))
    assert rows(typed) == [] and "by its text alone" in typed.notices()[0]
    for document in (Document(pdf(*[DRAWING] * 8), detail="high"), Media(pdf(*[DRAWING] * 80))):
        with pytest.raises(ContextLengthError, match="at least"):
            within(4096, document)


def test_budgets():
    assert [rows(within(8192, Image(LARGE, max_tokens=most))) for most in (None, 700, 64)] == [[832], [640], [64]]
    assert rows(within(8192, Image(LARGE, max_tokens=900), Media(LARGE), max_item_tokens=400)) == [320, 320]
    assert sum(rows(within(8192, Video(movie(200), max_tokens=400)))) == 5 * 64  # and five times in words
    with pytest.raises(MediaError, match="at least 64 tokens, over its budget of 63"):
        within(8192, Image(LARGE, max_tokens=63))


def test_a_budget_counts_words_too_and_never_cuts_them():
    page = pdf("\n".join(["one two three four five six seven eight"] * 20))  # about 185 tokens

    def shown(most):
        prompt = within(8192, Media(page, max_tokens=most))
        return rows(prompt), "eight" in tokenizer(SMOLVLM).decode(prompt.token_ids), "".join(prompt.notices())

    assert shown(600) == ([320], True, "") and shown(300) == ([64], True, "")
    assert shown(220)[:2] == ([], True) and "by its text alone" in shown(220)[2]
    assert shown(100)[:2] == ([64], False) and "without its text layer" in shown(100)[2]
    call = OpenedMedia(Audio(None, max_tokens=100), "call.wav", Sound(None, 60), "word " * 200)
    for model in (SMOLVLM, SMOLLM2):
        for item in (Media(page, max_tokens=50), Media(b"word " * 1_000_000, max_tokens=100), call):
            with pytest.raises(MediaError, match="over its budget"):
                render(model, user(item))
    film = OpenedMedia(Video(None, max_tokens=400), "a.mp4", load(Video(movie(200))), "word " * 200)
    assert rows(within(8192, film)) == [64, 64]


def test_pictures_that_a_text_model_misses_are_told():
    stamped_scan = b"BT/F 9 Tf 9 9 Td(Received)Tj ET 420 0 0 500 0 50 cm BI/W 1/H 1/BPC 8/CS/G ID x EI"
    (notice,) = render(SMOLLM2, user(Media(pdf("Letter", stamped_scan)))).notices()
    assert "has pictures on page 2" in notice


def test_too_many_items_are_refused_before_any_is_read():
    with pytest.raises(MediaError, match="3 media items, over the limit of 2"):
        within(8192, *[Image("absent.png")] * 3, max_items=2)


def test_usual_frames_yield_to_the_context_and_frames_that_were_asked_for_do_not():
    thinned = within(1024, Video(movie(200)))
    assert sum(rows(thinned)) == 10 * 64 and thinned.notices()[0].endswith("fit in the context")
    with pytest.raises(ContextLengthError):
        within(1024, Video(movie(200), frames=20))
    assert "only 2 of the 20 frames" in within(1024, Video(movie(200), frames=20, max_tokens=160)).notices()[0]


def test_sound_is_never_dropped_without_a_word():
    voiced = movie(10, sound=tone())
    assert "cannot hear the soundtrack" in render(SMOLVLM, user(Video(voiced))).notices()[0]
    assert render(SMOLVLM, user(Video(voiced, sound=False), Video(movie(10)))).notices() == []
    with pytest.raises(MediaError, match="cannot hear; give it a transcriber"):
        render(SMOLVLM, user(Media(recording(tone()))))
    with pytest.raises(MediaError, match=r"is a video, and .* takes only text; to use its soundtrack"):
        render(SMOLLM2, user(Media(voiced)))


def test_processor_keywords_are_honoured_or_refused_by_name():
    def tuned(item, **keywords):
        return sum(rows(render(SMOLVLM, user(item), mm_processor_kwargs=keywords)))

    assert tuned(Image(LARGE), do_image_splitting=False) == tuned(Image(LARGE), max_pixels=10_000) == 64
    assert [tuned(Video(movie()), fps=2), tuned(Video(movie(), frames=2), num_frames=5)] == [6 * 64, 2 * 64]
    for keywords in ({"crop": 1}, {"fps": "2"}, {"num_frames": 0}):
        with pytest.raises(RequestError, match=next(iter(keywords))):
            tuned(Image(LARGE), **keywords)


class SeesAndHears(Preprocessor):
    """A family with no video of its own."""

    placeholder, audio_placeholder = "<image>", "<global-img>"

    def plan(self, picture, detail, budget=None):
        return Plan("<image>" * 2, (), "")

    def tensors(self, picture, plan):
        return {"pixels": np.asarray(picture.decode())}

    def plan_audio(self, sound):
        return Plan("<global-img>" * round(sound.duration), (), "")

    def audio_tensors(self, sound, plan):
        return {"samples": sound.samples(16000)}

    def rope_positions(self, length, placed):
        return length, [list(positions) for _, positions in placed]


def test_sound_that_was_left_out_is_told_under_each_name(tmp_path):
    with av.open(tmp_path / "screen.mkv", "w") as container:
        for track in [container.add_stream("flac", 16000, layout="mono") for _ in ("desktop", "microphone")]:
            frame = av.AudioFrame.from_ndarray(tone()[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux([*track.encode(frame), *track.encode()])
    family = Renderer(checkpoint(SMOLVLM), tokenizer(SMOLVLM), preprocessor=SeesAndHears(None))
    first = family.render(Conversation([user(Media(tmp_path / "screen.mkv"))]))
    first.media[0].tensors()
    again = family.render(Conversation([user(Media((tmp_path / "screen.mkv").read_bytes()))]))
    assert first.notices() == [f"{tmp_path}/screen.mkv has 2 sound tracks, and only track 1 is heard"]
    assert again.notices() == ["the given bytes has 2 sound tracks, and only track 1 is heard"]


def test_a_family_hears_identical_channels_once_and_under_no_name():
    family = Renderer(checkpoint(SMOLVLM), tokenizer(SMOLVLM), preprocessor=SeesAndHears(None))
    prompt = family.render(Conversation([user(Audio(recording([tone(3), tone(3)]), channels=["agent", "customer"]))]))
    assert rows(prompt) == [3] and "agent" not in tokenizer(SMOLVLM).decode(prompt.token_ids)
    assert "same sound" in prompt.notices()[0]


def test_a_family_gets_timed_frames_soundtracks_and_channels_apart():
    family = Renderer(checkpoint(SMOLVLM), tokenizer(SMOLVLM), preprocessor=SeesAndHears(None))
    call = Audio(recording([tone(3), tone(3) * 0]), channels=["agent", "customer"], language="de")
    prompt = family.render(Conversation([user(Video(movie(10, sound=tone()), fps=2), call)]))
    assert rows(prompt) == [2, 2, 1, 3, 3] and len({item.key for item in prompt.media}) == 5
    assert prompt.rope_positions == (len(prompt.token_ids), [item.positions for item in prompt.media])
    assert "takes no language" in prompt.notices()[0]
    written = tokenizer(SMOLVLM).decode(prompt.token_ids)
    assert written.index("Frame at 0:00.5:") < written.index("agent:") < written.index("customer:")
    assert [round(float(item.tensors()["samples"].max()), 2) for item in prompt.media[3:]] == [0.25, 0]
