"""A core whose requests finish only when the test says so."""

import queue

from treadle.cores import End, Job, Update
from treadle.testing import Scripted
from treadle_types.events import TextEvent


class Held(Scripted):
    def __init__(self, on_submit=lambda job: None):
        super().__init__([])
        self.jobs, self.arrivals, self.on_submit = [], queue.SimpleQueue(), on_submit

    def submit(self, request):
        job = Job()
        job.text = request.turns[-1].parts[0]
        self.jobs.append(job)
        self.arrivals.put(job)
        self.on_submit(job)
        return job


def say(job, text):
    job.put(Update(0, [TextEvent(text)], [1]))


def echo(job):
    say(job, job.text)
    job.put(Update(0, end=End("stop", 1)), last=True)
