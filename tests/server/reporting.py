"""Lets simulated tasks use CPUs, memory and GPUs, and asks for reports."""

from pilot.protocol.messages import Measured
from pilot.protocol.report import Question
from tests.simulation.nodes import Node
from tests.simulation.referee import Referee

G = 2**30


def report(world, *jobs, **question):
    selectors = [str(job) for job in jobs] or None
    return world.server.call("full_report", Question(selectors=selectors, **question))


def uses(cpus=1.0, peak=None, mem=G, gpu=None, gpu_mem=None, card=80 * G, says=None):
    """What a run reports at its end. Each value may be a function of the run."""

    def of(run, seconds):
        busy, most, size, load, taken, words = (
            each(run) if callable(each) else each for each in (cpus, peak, mem, gpu, gpu_mem, says)
        )
        measured = Measured(most or busy, load and load * seconds, taken, card)
        return {
            "cpu_time": busy * seconds,
            "peak_mem": int(size),
            "measured": measured if seconds > 2 else None,
            "stderr_tail": words,
        }

    return of


def measure(monkeypatch):
    """Returns a mapping from jobs' names to their `uses`. Other jobs report nothing."""
    by_name, report_end = {}, Node._report

    def with_use(node, ended):
        execution = node.running[ended.run]
        if of := by_name.get(execution.run.name):
            ended = ended._replace(**of(execution.run, node.world.now - execution.started))
        report_end(node, ended)

    monkeypatch.setattr(Node, "_report", with_use)
    # The referee would take a peak of memory for the mark of an execution.
    monkeypatch.setattr(Referee, "_check_outcome", lambda *_: None)
    return by_name
