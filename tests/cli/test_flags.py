"""The loading flags repeat the engine's choices, so that `--help` need not import it."""

import pytest

from treadle.flags.arguments import parse
from treadle.flags.loading import load_options
from treadle.types.options import LoadOptions
from treadle_engine.models.model import CHOICES
from treadle_engine.options import SPECULATIONS


@pytest.mark.parametrize(("name", "values"), [*CHOICES.items(), ("speculation", SPECULATIONS)])
def test_a_flag_takes_every_value_of_its_keyword(name, values):
    for value in values:
        assert load_options(parse(["chat", f"--{name.replace('_', '-')}", value or "none"])) == {name: value}


def test_every_keyword_but_the_media_policy_is_a_flag(capsys):
    with pytest.raises(SystemExit):
        parse(["chat", "--help"])
    shown = capsys.readouterr().out.replace("--chat-format", "--format").split()
    missing = [name for name in LoadOptions.__annotations__ if f"--{name.replace('_', '-')}" not in shown]
    assert missing == ["media_policy"]
