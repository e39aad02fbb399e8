"""Real pictures, documents, speech and thinking through Responses, Messages and batches, under the real clients."""

import base64
import io
import json

import anthropic
import pytest
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

from tests.sdk.cores.speech.recordings import CLIPS
from tests.sdk.server.api.test_batches import results, until
from tests.sdk.server.serving import serve_command

SEES, THINKS = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
)
GREEDY = {"temperature": 0}

pytestmark = pytest.mark.slow


class Capital(BaseModel):
    city: str = Field(max_length=20)


def written(word, kind):
    """A file that shows a word, in base64."""

    picture, file = Image.new("RGB", (400, 200), "white"), io.BytesIO()
    ImageDraw.Draw(picture).text((40, 50), word, "black", font_size=72)
    picture.save(file, kind)
    return base64.b64encode(file.getvalue()).decode()


def started(folder, *arguments):
    with serve_command(*arguments, "--quantization", "int8", "--data-folder", folder) as (served, _):
        served.anthropic = anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0)
        with served.anthropic:
            yield served


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    flags = ["--transcriber", "openai/whisper-tiny", "--max-media-tokens", "100"]
    yield from started(tmp_path_factory.mktemp("data"), SEES, *flags)


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "template.jinja").write_text(TEMPLATE)
    yield from started(folder, THINKS, "--chat-template", folder / "template.jinja")


def test_responses_see_hear_and_remember(seeing):
    client, asked = seeing.client, {"model": SEES, "max_output_tokens": 20, **GREEDY}

    def ask(part, question="What word is written here?"):
        return [{"role": "user", "content": [part, {"type": "input_text", "text": question}]}]

    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{written('harbor', 'PNG')}"}
    with client.responses.stream(**asked, input=ask(picture)) as stream:
        first = stream.get_final_response()
    assert "harbor" in first.output_text.lower()
    second = client.responses.create(**asked, input="Which word was that?", previous_response_id=first.id)
    assert "harbor" in second.output_text.lower()
    assert second.usage.input_tokens_details.cached_tokens > 64  # the picture's tokens
    file = client.files.create(file=("a.pdf", base64.b64decode(written("meadow", "PDF"))), purpose="user_data")
    read = client.responses.create(**asked, input=ask({"type": "input_file", "file_id": file.id}))
    assert "meadow" in read.output_text.lower()
    sound = {"data": base64.b64encode((CLIPS / "train.opus").read_bytes()).decode(), "format": "opus"}
    heard = ask({"type": "input_audio", "input_audio": sound}, "On which day do they travel?")
    assert "monday" in client.responses.create(**asked, input=heard).output_text.lower()


@pytest.mark.parametrize(
    ("block", "kind", "word"), [("image", "image/png", "garden"), ("document", "application/pdf", "winter")]
)
def test_messages_see(seeing, block, kind, word):
    source = {"type": "base64", "media_type": kind, "data": written(word, kind.partition("/")[2])}
    content = [{"type": block, "source": source}, {"type": "text", "text": "What word is written here?"}]
    asked = {"model": SEES, "messages": [{"role": "user", "content": content}]}
    with seeing.anthropic.messages.stream(**asked, max_tokens=20, extra_body=GREEDY) as stream:
        message = stream.get_final_message()
    assert word in message.content[0].text.lower()
    counted = seeing.anthropic.messages.count_tokens(**asked).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_batch_sees_and_a_broken_picture_fails_alone(seeing):
    def row(name, data):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        content = [picture, {"type": "text", "text": "What word is written here?"}]
        body = {"model": SEES, "messages": [{"role": "user", "content": content}], "max_tokens": 20, **GREEDY}
        return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})

    rows = [row("broken", written("broken", "PNG")[:400]), row("silver", written("silver", "PNG"))]
    file = seeing.client.files.create(file=("in.jsonl", "\n".join(rows).encode()), purpose="batch")
    asked = {"input_file_id": file.id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    batch = until(seeing, seeing.client.batches.create(**asked))
    (good,), (bad,) = results(seeing, batch.output_file_id), results(seeing, batch.error_file_id)
    assert "silver" in good["response"]["body"]["choices"][0]["message"]["content"].lower()
    assert (bad["custom_id"], bad["response"]["body"]["error"]["code"]) == ("broken", "invalid_media")


def test_messages_think_within_their_budget_and_take_it_back(thinking):
    messages, question = thinking.anthropic.messages, [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": THINKS, "thinking": {"type": "enabled", "budget_tokens": 6}, "output_format": Capital}
    with messages.stream(**asked, messages=question, max_tokens=60, extra_body=GREEDY) as stream:
        first = stream.get_final_message()
    thought, answer = first.content
    assert thought.thinking and answer.parsed_output.city == "Paris"
    assert 6 <= first.usage.output_tokens_details.thinking_tokens < 12

    def count(*blocks):
        turns = [*question, {"role": "assistant", "content": [*blocks, {"type": "text", "text": "Paris"}]}, *question]
        return messages.count_tokens(model=THINKS, messages=turns).input_tokens

    assert count() < count(thought) == count(thought.model_copy(update={"thinking": ""}))
    assert [block.type for block in messages.create(model=THINKS, messages=question, max_tokens=5).content] == ["text"]


def test_responses_think_before_a_typed_answer(thinking):
    asked = {"model": THINKS, "input": "What is the capital of France?", "max_output_tokens": 40, **GREEDY}
    with thinking.client.responses.stream(**asked, reasoning={"summary": "auto"}, text_format=Capital) as stream:
        deltas = [event.delta for event in stream if event.type == "response.reasoning_text.delta"]
        response = stream.get_final_response()
    thought = response.output[0]
    assert "".join(deltas) == thought.content[0].text == thought.summary[0].text != ""
    assert response.output_parsed.city == "Paris"
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
