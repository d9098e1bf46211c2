from types import SimpleNamespace

from pilot.cli.wait_notes import WaitNotes
from pilot.protocol.views import Progress
from tests.server.conftest import site
from tests.server.helpers import queues

__all__ = ["site"]


def test_each_reason_is_told_once(site):
    world, user = site(queues(cpu=""))
    world.server.call("pause_queue", "cpu")
    job, told = user.submit(tasks=3), []
    server = SimpleNamespace(why=lambda *target: world.server.call("why", *target))
    notes = WaitNotes(server, told.append)

    def wait(seconds):
        for _ in range(seconds):
            world.run_for(1)
            (row,) = world.server.call("watch", [str(job)])
            notes.update(Progress(*row), world.now)

    wait(4)
    assert told == []
    wait(200)
    assert len(told) == 1
    assert "pq alloc resume cpu" in told[0]
    world.batch.waits["cpu"] = (1000, 1000)
    world.server.call("resume_queue", "cpu")
    wait(200)
    assert len(told) == 2
    assert "has been pending" in told[1]
