"""Exit statuses, and messages on standard error. Standard output is only for results."""

import sys

SOME_FAILED, COULD_NOT_START = 1, 2

# A file's name, or what a model read in it, must not be able to steer the terminal.
_CONTROLS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n\r"}


def printable(text: str) -> str:
    """Replace the control characters that a terminal would obey."""
    return text.translate(_CONTROLS)


def notice(message: object) -> None:
    """Print a message on standard error, as one line."""
    print("treadle:", printable(" ".join(str(message).splitlines())), file=sys.stderr)
