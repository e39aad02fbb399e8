"""Options from the environment: `--max-body-mib` is also `TREADLE_MAX_BODY_MIB`. A flag that is given wins."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from treadle.flags.errors import UsageError

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def fill(parser: argparse.ArgumentParser, args: argparse.Namespace, argv: Sequence[str]) -> None:
    """Set each option that `argv` does not give from its variable, if there is one."""
    given = {word.partition("=")[0] for word in argv}
    for action in parser._actions:
        name = action.option_strings[-1].removeprefix("--") if action.option_strings else action.dest
        variable = "TREADLE_" + name.upper().replace("-", "_")
        is_given = given.intersection(action.option_strings) if action.option_strings else getattr(args, action.dest)
        text = os.environ.get(variable)
        if name == "port" and text and text.startswith("tcp://"):  # Kubernetes sets it for a Service named treadle
            continue
        # Empty counts as unset, except for the key: a secret that failed to arrive must not open the server.
        if is_given or action.dest == "help" or text is None or (not text and name != "api-key"):
            continue
        try:
            setattr(args, action.dest, _value(action, name, text))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UsageError(f"{variable}: {error}") from None


def _value(action: argparse.Action, name: str, text: str) -> Any:
    if name == "api-key":  # one a line, as a key may hold anything else
        return text.strip().split("\n")
    if action.nargs == "*" or isinstance(action, argparse._AppendAction):
        return text.replace(",", " ").split()
    choices = _BOOLEANS if action.nargs == 0 else action.choices
    text = text.lower() if action.nargs == 0 else text
    if choices and text not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
    return _BOOLEANS[text] if action.nargs == 0 else action.type(text) if callable(action.type) else text
