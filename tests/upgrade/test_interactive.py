from tests.cli.console import Console
from tests.cli.helpers import gated
from tests.releases import until_connected


def test_an_older_server_and_an_older_worker_are_named(pq, installed):
    pq.start()
    pq.worker("--cpus", 2)
    job = pq.submit(*gated("go"))
    pq.until_state(job, "running")
    installed.upgrade()
    assert "`pq server restart`" in pq("exec", job, "true", code=2).stderr
    assert "`pq server restart`" in Console(pq, "run", "--pty", "bash").finish(2)
    pq("server", "restart")
    until_connected(pq, 1)
    assert "is older than this pq" in pq("exec", job, "true", code=2).stderr
