"""Function calls that run more than once."""

import os
import time


def hold(megabytes):
    held = b"x" * (megabytes << 20)
    if megabytes:  # the worker measures about once a second
        time.sleep(60 if os.environ["PQ_ATTEMPT"] == "1" else 1.2)
    return len(held) >> 20, os.environ["PQ_ATTEMPT"]


def test_a_call_with_more_memory_gets_no_process_with_the_old_limit(client):
    with client.executor(mem="100M,400M") as pool:
        large, small = pool.submit(hold, 150), pool.submit(hold, 0)
        assert (large.result(), small.result()) == ((150, "2"), (0, "1"))


def say_and_fail():
    print("attempt", os.environ["PQ_ATTEMPT"])
    raise KeyError("iron")


def test_a_call_s_attempts_and_its_failure(client):
    with client.executor(retries=1, stdout="said-{task}") as pool:
        assert isinstance(pool.submit(say_and_fail).exception(), KeyError)
    job = client.jobs()[-1]
    assert job.logs(attempt=1) == "attempt 1\n"
    assert "The end of its stdout:\n  attempt 2\n" in job.why()
    assert "pq retry" not in job.why()
