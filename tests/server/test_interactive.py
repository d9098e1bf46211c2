"""Where `pq exec` may go, and what becomes of a job with `--pty` whose client is gone."""

import pytest

from pilot.model.errors import Refused
from pilot.protocol import features
from pilot.protocol.rpc import Place
from tests.server.helpers import bought, queues, restart, retry, states

PTY = {"pty": True, "stdout": "none", "stderr": "none", "max_restarts": 0}


def locate(world, job, task=None, node=0):
    return Place(*world.server.call("locate", str(job), task, node))


def test_one_running_task_needs_no_name_and_the_rest_are_refused(site):
    world, user = site(nodes=1, cpus=2)
    job = user.submit(lambda run: 100 if run.task else 10, tasks=3, cpus=1)
    world.run_for(1)
    with pytest.raises(Refused, match=r"2 running tasks: 1\.0, 1\.1\. .*`pq exec 1\.0`"):
        locate(world, job)
    with pytest.raises(Refused, match=r"still waiting.*`pq why 1\.2`"):
        locate(world, job, 2)
    with pytest.raises(Refused, match="has no task 3"):
        locate(world, job, 3)
    world.run_for(104)
    with pytest.raises(Refused, match=r"has ended \(finished\).*`pq logs 1\.0`"):
        locate(world, job, 0)
    assert locate(world, job).name == "1.2"


def test_nodes_count_from_zero_and_an_older_worker_is_refused(site):
    world, user = site(nodes=2, group="g")
    job = user.submit(100, nodes=2)
    world.run_for(1)
    places = [locate(world, job, node=node) for node in (0, 1)]
    assert [place.host for place in places] == list(user.task(job)["nodes"])
    for node in (-1, 2):
        with pytest.raises(Refused, match=f"2 nodes, counted from 0.* 1 is {places[1].host}"):
            locate(world, job, node=node)
    world.server.state.registry.workers[places[1].worker].features -= {features.EXEC}
    with pytest.raises(Refused, match="is older than this pq"):
        locate(world, job, node=1)


def test_a_job_lives_only_while_it_is_attended(site):
    world, user = site("server: {worker_timeout: 20s}\nqueues: {}")
    attended, deserted, plain = user.submit(**PTY), user.submit(**PTY), user.submit()
    for turn in range(8):
        assert world.server.call("attend", attended) is None
        restart(world) if turn == 1 else world.run_for(5)
    assert [states(user, job) for job in (attended, deserted, plain)] == ["w", "c", "w"]
    world.run_for(20)
    assert user.task(attended)["reason"] == "hangup"
    with pytest.raises(Refused, match="pq run --pty"):
        retry(world, attended)


def test_a_stop_leaves_no_such_job_for_the_next_server(site):
    world, user = site(queues(cpu=""))
    job = user.submit(hold=True, **PTY)
    world.server.call("stop", False)
    world.run_for(1)
    world.server.start()
    assert (states(user, job), bought(world)) == ("c", [])


def test_it_is_not_revived_downstream(site):
    world, user = site(nodes=1)
    parent = user.submit(code=lambda run: int(run.attempt == 1))
    child = user.submit(after=(parent,), **PTY)
    world.run_for(5)
    retry(world, parent, downstream=True)
    world.run_for(5)
    assert states(user, parent) + states(user, child) == "fc"


def test_the_server_checks_the_options_too(site):
    _, user = site(nodes=1)
    assert user.submit(tasks=2, **PTY) is None
    assert "an array" in user.refusals[0]
