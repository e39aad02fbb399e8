import io
from pathlib import Path

from tests.sdk.server.serving import Replay
from treadle import ContextLengthError
from treadle.cli import main, models
from treadle.cores import End, Update
from treadle.cores.default_models import PICTURE_MODEL, TEXT_MODEL
from treadle_types.events import ReasoningEvent, TextEvent


def test_one_answer(treadle):
    ran = treadle("chat Hello --device cpu --system Terse. --temperature 0 --thinking 9", "Hi there.")
    assert (ran.status, ran.out, ran.err) == (0, "Hi there.\n", "")
    assert ran.loads[0][0] == TEXT_MODEL
    (request,) = ran.model.requests
    assert request.messages == [{"role": "system", "content": "Terse."}, {"role": "user", "content": "Hello"}]
    assert (request.sampling, request.thinking_budget) == ({"temperature": 0}, 9)


def test_attachments_choose_the_model(treadle):
    ran = treadle("chat Compare --device cpu -a p.png -a a.txt", "Alike.")
    assert ran.loads[0][0] == PICTURE_MODEL
    assert [item.source.name for item in ran.model.requests[0].media] == ["p.png", "a.txt"]


def test_a_conversation_remembers_and_outlives_a_failed_turn(treadle, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\nlong\ntwo"))
    ran = treadle("chat -m any -a p.png --system Terse.", "First.", ContextLengthError("too long"), "Second.")
    assert (ran.status, ran.out, ran.err) == (1, "First.\nSecond.\n", "treadle: too long\n")
    last = ran.model.requests[-1]
    assert [turn.parts[-1] for turn in last.turns] == ["Terse.", "one", "First.", "two"]
    assert len(last.media) == 1


def test_a_cut_answer_says_so(treadle):
    ran = treadle("chat Hello -m any --max-tokens 2", "one two three")
    assert ran.out == "one two\n" and "cut off" in ran.err


def test_reasoning_is_not_part_of_the_result(monkeypatch, capsys):
    core = Replay(Update(0, [ReasoningEvent("Hmm."), TextEvent("Four.")], end=End("stop", 1)))
    monkeypatch.setattr(models, "open_core", lambda name, **_: core)
    assert main(["chat", "Sum?", "-m", "any"]) == 0
    assert capsys.readouterr() == ("Four.\n", "Hmm.\n")


def test_a_conversation_keeps_an_attachment_as_it_was(treadle, monkeypatch):
    def lines():
        yield "What is it?"
        Path("a.txt").write_text("Something else")
        yield "And now?"

    monkeypatch.setattr("treadle.cli.commands.chat._lines", lines)
    first, second = treadle("chat -a a.txt", "A receipt.", "The same.").model.requests
    assert first.messages[0] == second.messages[0]
    assert second.media[0].source.data == b"Receipt A"
