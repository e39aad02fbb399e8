"""Scripted models for the tests of extraction."""

from dataclasses import replace

from treadle import LLM, ContextLengthError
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


class Answering(Scripted):
    """Answers by a function of the last document and what follows it, since parts are asked in no fixed order."""

    def __init__(self, answer, max_context=10**6, probability=None):
        super().__init__([])
        self._answer, self._probability = answer, probability
        self.info = replace(self.info, max_context=max_context)

    def submit(self, request):
        room = self.info.max_context - len(self.prompt_tokens(request))
        document, _, question = request.turns[-1].parts[-1].rpartition("\n</document>")
        answer = self._answer(document.removeprefix("<document>\n"), question)
        self.requests.append(request)
        limit = min(room, request.sampling.get("max_tokens", room))
        request = replace(request, sampling={**request.sampling, "max_tokens": limit})
        if room <= 0:
            return Scripted([ContextLengthError("the prompt is too long")]).submit(request)
        return (Measured([answer], self._probability) if self._probability else Scripted([answer])).submit(request)
