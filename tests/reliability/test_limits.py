"""What users really bring passes; past a limit, pq refuses and names it."""

import pytest

from pilot import Client, Refused
from pilot.model import limits


@pytest.fixture
def client(pq):
    pq.start()
    with Client(pq.dir) as opened:
        yield opened


def test_large_inputs_run(pq, client):
    pq.worker("--cpus", 1)
    entry, words = "e" * limits.ENTRY_BYTES, ["w" * 99] * 5000
    script = ["sh", "-c", "echo $# ${#PQ_ENTRY} ${#LARGE}", "sh", *words]
    job = client.submit(script, each_line=[entry], env={"LARGE": "v" * 100_000}, cwd=pq.cwd)
    assert (job.wait(), job.logs()) == ("finished", f"5000 {len(entry)} 100000\n")
    assert client.submit(["true"], array=range(limits.ARRAY_TASKS), tags="none").cancel() == 10**8


def test_past_a_limit_nothing_is_accepted(client):
    deep = []
    for _ in range(limits.NESTING + 1):
        deep = [deep]
    for command, options, named in [
        (["x" * 1000] * 2100, {}, "2M"),
        (["true"], {"env": {f"V{n}": "x" * 100_000 for n in range(22)}}, "2M"),
        (["true"], {"each_line": ["x" * (limits.ENTRY_BYTES + 1)]}, "127.98K"),
        (["true"], {"array": range(limits.ARRAY_TASKS + 1)}, "100,000,000"),
        (["true"], {"key": "k" * 1025}, "1024"),
        (["true"], {"from_json": [deep]}, "100"),
    ]:
        with pytest.raises(Refused, match=named):
            client.submit(command, **options)
    assert client.jobs() == []
