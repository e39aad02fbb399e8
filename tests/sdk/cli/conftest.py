import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import PIL.Image
import pytest

from treadle.cli import main, models
from treadle.cli.commands.extract import records
from treadle.cores.loading import open_core
from treadle.testing import Scripted

SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string"},
        "items": {
            "type": "array",
            "items": {"type": "object", "properties": {"name": {"type": "string"}, "price": {"type": "number"}}},
        },
    },
    "required": ["shop"],
}


@dataclass
class Ran:
    model: Scripted
    loads: list = field(default_factory=list)  # each model's name and keywords
    status: int = 0
    out: str = ""
    err: str = ""

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def data(self):
        return [row.get("data") for row in self.rows]

    def refused(self, cause):
        """Whether it could not start, said why in one line, and loaded no model."""
        assert (self.status, self.out, self.loads) == (2, "", [])
        assert self.err.count("\n") == 1 and cause in self.err, self.err
        return True


@pytest.fixture
def treadle(tmp_path, monkeypatch, capsys):
    """Runs the command with a scripted model, in a folder that holds s.json, a.txt, b.txt, c.txt and p.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_READER", "none")
    monkeypatch.setattr(records, "FILES_AT_ONCE", 1)  # a script answers in turn, so the files must ask in turn
    Path("s.json").write_text(json.dumps(SCHEMA))
    for name in "abc":
        Path(f"{name}.txt").write_text(f"Receipt {name.upper()}")
    PIL.Image.new("RGB", (8, 8)).save("p.png")

    def run(words, *script, sees=True):
        ran = Ran(Scripted(script))
        ran.model.info = replace(ran.model.info, sees=sees)

        def load(name, media_policy, **options):
            assert media_policy.isolated
            ran.loads.append((name, options))
            return open_core(ran.model, **options)

        monkeypatch.setattr(models, "open_core", load)
        ran.status = main(words.split() if isinstance(words, str) else words)
        ran.out, ran.err = capsys.readouterr()
        return ran

    return run
