"""Pictures in prompts, held to transformers' processor."""

from functools import cache

import numpy as np
import pytest

from tests.multimodal.samples import photo, saved
from tests.sdk.render.models import (
    SMOLLM2,
    SMOLVLM,
    assistant,
    call,
    checkpoint,
    render,
    renderer,
    result,
    text,
    tokenizer,
    user,
)
from treadle.types.request import Conversation
from treadle_multimodal import MediaPolicy, Picture, preprocessor_for
from treadle_types.errors import ContextLengthError, MediaError
from treadle_types.media import Document, Image, Media

PNG = saved(photo())


@cache
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(checkpoint(SMOLVLM).folder, backend="pil")


def expected(parts, **options):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    prompt = processor().apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor()(text=prompt, images=[part for part in parts if not isinstance(part, str)], **options)


def check(parts, detail, **options):
    wanted = expected(parts, **options)
    prompt = render(SMOLVLM, user(*(p if isinstance(p, str) else Image(saved(p), detail=detail) for p in parts)))
    assert prompt.token_ids == list(wanted["input_ids"][0])
    pixels = [item.tensors()["pixels"] for item in prompt.media]
    assert {tiles.dtype for tiles in pixels} == {np.dtype("float32")}
    assert np.abs(np.concatenate(pixels) - np.asarray(wanted["pixel_values"][0])).max() < 1e-6
    assert [len(item.positions) for item in prompt.media] == [64 * len(tiles) for tiles in pixels]
    placeholders = [at for at, token in enumerate(prompt.token_ids) if token == processor().image_token_id]
    assert [position for item in prompt.media for position in item.positions] == placeholders


@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (2500, 90), (1, 1), (3000, 1)])
def test_high_detail(size):
    check([photo(*size), "What is this?"], "high")


def test_low_detail():
    check([photo(700, 300), "What is this?"], "low", do_image_splitting=False)


def test_several_pictures_among_text():
    check(["Compare ", photo(400, 90), " with\n", photo(90, 300, 1), photo(400, 90), "please."], "high")


@pytest.mark.parametrize("longest", [512, 1536, 2048, 5120])
def test_grids_of_many_sizes(longest):
    def read_json(name):
        return checkpoint(SMOLVLM).json(name) | {"size": {"longest_edge": longest}}

    ours, theirs = preprocessor_for(read_json), processor().image_processor
    for width, height in np.random.default_rng(0).integers(50, 3000, (300, 2)).tolist():
        _, rows, columns = theirs.get_number_of_image_patches(height, width, {"size": {"longest_edge": longest}})
        assert ours.plan(Picture(None, 0, width, height), "high").grid[:2] == (rows, columns), (width, height)


def test_keys_follow_content_and_detail(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    pages = saved(photo(), "TIFF", save_all=True, append_images=[photo(seed=1)])
    parts = Image(PNG), Media(path), Image(PNG, detail="high"), Image(photo(seed=2)), Media(pages)
    keys = [item.key for item in render(SMOLVLM, user(*parts)).media]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4, 5]


def test_pixels_are_decoded_only_when_asked_for(tmp_path):
    (path := tmp_path / "cut.png").write_bytes(PNG[:-200])
    (item,) = render(SMOLVLM, user(Image(path))).media
    with pytest.raises(MediaError, match=r"cut\.png is a damaged or truncated PNG"):
        item.tensors()


def test_a_typed_placeholder_is_text():
    prompt = render(SMOLVLM, user("<image>", Image(PNG, detail="low"), "<ima", "ge>"))
    assert prompt.token_ids.count(tokenizer(SMOLVLM).added["<image>"]) == len(prompt.media[0].positions) == 64


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages if m.role != 'tool' %}{{ m.content + '' }}{% endfor %}"]
)
def test_a_tool_can_return_a_picture(template):
    calls = assistant(calls=[call("a", "Oslo"), call("b", "Rome")])
    turns = user("Look."), calls, result("b", Image(PNG, detail="high")), result("a", "Here.", Image(PNG, detail="low"))
    assert [len(item.positions) for item in render(SMOLVLM, *turns, chat_template=template).media] == [64, 13 * 64]


def test_a_text_model_refuses_a_picture_and_reads_a_text_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    with pytest.raises(MediaError, match=r"a\.png is a picture, and .*SmolLM2.* takes only text"):
        render(SMOLLM2, user(Media(path)))
    for model in (SMOLLM2, SMOLVLM):
        assert "Read:\nTotal 5\nHow much?" in text(model, user("Read:", Media(b"Total 5"), "How much?"))


def test_too_many_pages_are_refused_before_they_are_written_out():
    pages = saved(photo(), "TIFF", save_all=True, append_images=[photo()] * 99)
    with pytest.raises(ContextLengthError, match=f"at least {100 * 13 * 64} tokens"):
        renderer(SMOLVLM, max_context=8192).render(Conversation([user(Document(pages, detail="high"))]))


def test_the_policy_reaches_the_fetcher(tmp_path):
    with pytest.raises(MediaError, match="local files are not allowed"):
        renderer(SMOLVLM, media_policy=MediaPolicy(files=False)).render(Conversation([user(Image(tmp_path / "a.png"))]))
