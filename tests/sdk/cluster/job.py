"""A Ray Data job, as a user would write one. It is run as a script: MODEL SPEECH_MODEL OUTPUT."""

import json
import os
import signal
import sys
from pathlib import Path

import pydantic
import ray

from tests.sdk.cores.speech.recordings import CLIPS
from treadle import cluster

model, whisper, output = sys.argv[1:]
fatal = Path(output).with_name("died")


class Verdict(pydantic.BaseModel):
    paid: bool

    @pydantic.model_validator(mode="after")
    def die_once(self):
        """In the worker, in the middle of its second batch of rows."""
        os.environ["ANSWERS"] = str(int(os.environ.get("ANSWERS", "0")) + 1)
        if os.environ["ANSWERS"] == "70" and not fatal.exists():
            fatal.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self


ray.init("local", num_cpus=2, include_dashboard=False)
notes = [{"n": n, "note": None if n == 7 else f"Invoice {n}"} for n in range(256)]
invoices = ray.data.from_items(notes, override_num_blocks=4)
extracted = cluster.extract(invoices, model, schema=Verdict, text="note", replicas=2, temperature=0, dtype="float32")
rows = {"extracted": extracted.take_all()}

calls = ray.data.read_binary_files([str(CLIPS / "train.opus"), __file__], include_paths=True)
heard = cluster.transcribe(calls, whisper, media="bytes", language="en", quantization="int8")
rows["heard"] = heard.select_columns(["path", "data", "error"]).take_all()
Path(output).write_text(json.dumps(rows))
