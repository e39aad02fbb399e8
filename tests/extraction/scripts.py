"""Scripted models for the tests of extraction."""

from dataclasses import replace

from treadle import LLM
from treadle.cores import Job
from treadle.testing import Scripted, _updates


def extracted(document, schema, *answers, **options):
    with LLM(Scripted(answers)) as llm:
        return llm.extract(document, schema=schema, **options)


def record_of(**properties):
    """A JSON Schema in which every property is required."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def prompt_of(request):
    return "\n".join(part for turn in request.turns for part in turn.parts if isinstance(part, str))


class Measured(Scripted):
    """Gives every answer a probability, as a real model does, so that it may be asked again."""

    def __init__(self, script, probability=0.99):
        super().__init__(script)
        self._probability = probability

    def submit(self, request):
        self.requests.append(request)
        *updates, last = _updates(request, self._script.popleft(), 0)
        job = Job()
        for update in updates:
            job.put(update)
        job.put(replace(last, end=replace(last.end, certainty=[(0, 10**6, self._probability)])), last=True)
        return job
