"""Exit statuses, and standard error, where everything that is not a result goes."""

import sys

SOME_FAILED, COULD_NOT_START = 1, 2

# A file's name, or what a model read in it, must not be able to steer the terminal.
_CONTROLS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n\r"}


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def notice(message: object) -> None:
    print("treadle:", printable(" ".join(str(message).splitlines())), file=sys.stderr)
