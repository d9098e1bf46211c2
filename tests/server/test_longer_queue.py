"""After a `walltime` end, a retry goes to a longer queue among those that the task may use."""

import pytest

from tests.server.helpers import queues, retry

EITHER_WAY = pytest.mark.parametrize("is_whole", [True, False], ids=["the job", "the task"])


@pytest.fixture
def two_queues(site):
    return site(queues(short="walltime: 2m", long="walltime: 10m"))


def ending(user, job):
    user.wait(limit=2000)
    task = user.task(job)
    return task["reason"] or task["state"], task["alloc"]


@EITHER_WAY
@pytest.mark.parametrize(
    ("of_the_job", "own", "then"),
    [
        (("short",), ("short", "long"), ("finished", "long")),
        ((), ("short",), ("walltime", "short")),
    ],
)
def test_a_task_s_own_request_decides(two_queues, is_whole, of_the_job, own, then):
    world, user = two_queues
    job = user.submit(
        seconds=lambda run: 200 if run.attempt > 1 else 1,
        code=lambda run: int(run.attempt == 1),
        allocs=of_the_job,
    )
    user.wait()
    retry(world, (job, 0), allocs=own)
    assert ending(user, job) == ("walltime", "short")
    retry(world, job if is_whole else (job, 0))
    assert ending(user, job) == then


@EITHER_WAY
@pytest.mark.parametrize(
    ("before", "new", "then"),
    [
        (("short",), ("short", "long"), ("finished", "long")),
        ((), ("short",), ("walltime", "short")),
    ],
)
def test_the_queues_that_the_retry_names_decide(two_queues, is_whole, before, new, then):
    world, user = two_queues
    job = user.submit(seconds=200, allocs=before)
    assert ending(user, job) == ("walltime", "short")
    retry(world, job if is_whole else (job, 0), allocs=new)
    assert ending(user, job) == then
