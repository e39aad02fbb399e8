"""The journal under jobs that resume, and the atomic write under it."""

from contextlib import closing

import pytest

from treadle import RequestError
from treadle.bulk.journal import Journal


def test_a_journal_stays_locked_and_whole_through_rewrites_that_succeed_or_fail(tmp_path):
    def interrupted():
        yield b"lost\n"
        raise KeyboardInterrupt

    path = tmp_path / "journal"
    with closing(Journal(path)) as journal:
        journal.lock(path)
        offsets = [journal.append(line) for line in (b"one\n", b"three\n")]
        assert journal.rewrite(map(journal.line_at, reversed(offsets))) == [0, 6]
        with pytest.raises(KeyboardInterrupt):
            journal.rewrite(interrupted())
        with pytest.raises(RequestError, match="another run"):
            Journal(path).lock(path)
        assert journal.line_at(0) == b"three\n" and journal.append(b"torn") == 10
    assert list(Journal(path).lines()) == [(0, b"three\n"), (6, b"one\n"), (10, b"torn")]
    assert list(tmp_path.iterdir()) == [path]
