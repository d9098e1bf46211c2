"""What calls print appears on the program's own stdout and stderr."""

import io
import os
import sys
import threading
from pathlib import Path

import psutil
import pytest

from pilot import Client, Refused
from pilot.client.call_output import CallOutput
from tests.support import until

PLACES = {
    "packed": {},
    "own files": {"stdout": "logs/{task}.out", "stderr": "logs/{task}.err"},
    "a file for each attempt": {"stdout": "{job}.{task}.{attempt}.out"},
    "shared files": {"stdout": "all.out", "stderr": "{job}.err"},
}
everywhere = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@pytest.fixture
def output(client):
    output = CallOutput(client._session)
    yield output
    output.close()


def run(client, output, code, tasks=1, **options):
    """Follows an array of shell commands, whose output lies where that of calls does."""
    job = client.submit(["sh", "-c", code], array=range(tasks), hold=True, **options)
    output.follow(job.id)
    job.release()
    return job


def finish(output, job):
    job.wait()
    for task in job.tasks():
        output.ended(job.id, task.task)


def shown(capsys):
    return tuple(sorted(text.splitlines()) for text in capsys.readouterr())


@everywhere
def test_all_is_shown_once_by_the_end_of_a_call(client, output, capsys, place):
    finish(output, run(client, output, "echo o$PQ_TASK_ID; echo e$PQ_TASK_ID >&2", 3, **place))
    assert shown(capsys) == (["o0", "o1", "o2"], ["e0", "e1", "e2"])
    output.close()
    assert shown(capsys) == ([], [])


@everywhere
def test_whole_lines_are_shown_while_it_runs(client, output, monkeypatch, gate, place):
    code = rf"printf 'one\ncaf\303'; until [ -e {gate.path} ]; do sleep 0.02; done; printf '\251'"
    monkeypatch.setattr(sys, "stdout", cell := io.StringIO())
    job = run(client, output, code, **place)
    assert until(cell.getvalue) == "one\n"
    monkeypatch.setattr(sys, "stdout", cell := io.StringIO())
    gate.open()
    finish(output, job)
    assert cell.getvalue() == "café\n"


@everywhere
def test_each_attempt_is_shown(client, output, capsys, place):
    finish(output, run(client, output, "echo $PQ_ATTEMPT; [ $PQ_ATTEMPT = 3 ]", retries=2, **place))
    assert capsys.readouterr().out == "1\n2\n3\n"


@pytest.mark.parametrize("name", ["{task}.log", "all.log"])
def test_both_streams_in_one_file_that_an_earlier_program_left(client, output, capsys, name):
    for old in ("0.log", "all.log"):
        Path(old).write_text("old\n")
        os.utime(old, (0, 0))
    finish(output, run(client, output, "echo a; echo b >&2", stdout=name, stderr=f"./{name}"))
    assert capsys.readouterr() == ("a\nb\n", "")


def test_a_call_that_never_ran_shows_no_earlier_file(client, output, capsys):
    Path("0.log").write_text("old\n")
    job = client.submit(["true"], array=[0], hold=True, stdout="{task}.log")
    output.follow(job.id)
    job.cancel()
    finish(output, job)
    assert capsys.readouterr() == ("", "")


def test_many_jobs_share_a_file_a_thread_and_a_connection(client, output, capsys):
    def held():
        return threading.active_count(), psutil.Process().num_fds()

    finish(output, run(client, output, "echo first", stdout="all.log"))
    before = held()
    jobs = [run(client, output, f"echo {number}", stdout="all.log") for number in range(9)]
    for job in jobs:
        finish(output, job)
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert shown(capsys) == ([*"012345678", "first"], [])


def test_bytes_that_are_not_text_and_a_stream_that_takes_little(client, output, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "stderr", closed := io.StringIO())
    closed.close()
    finish(output, run(client, output, r"echo lost >&2; printf '\377 \303\251\n'"))
    assert written.getvalue() == b"\\xff \\xe9\n"


def test_output_that_cannot_be_read_is_told_once(client, output, caplog):
    job = run(client, output, "true")
    finish(output, job)
    index = next(Path(f"pq-{job.id}").glob("*.index"))
    index.with_stem(index.stem + "0").write_bytes(bytes(64))
    finish(output, job)
    finish(output, job)
    (message,) = caplog.messages
    assert f"Cannot show the output of job {job.id}" in message


def test_a_program_whose_output_goes_to_the_calls_file_does_not_echo_it(shared, tmp_path):
    program = """
import pilot, pilot.client.call_output
pq = pilot.Client()
output = pilot.client.call_output.CallOutput(pq._session)
job = pq.submit(["echo", "once"], array=[0], stdout="all.log", hold=True)
output.follow(job.id), job.release(), job.wait(), output.ended(job.id, 0), output.close()
"""
    with open("all.log", "a") as log:
        options = {"stdout": log, "capture_output": False, "cwd": tmp_path}
        shared.run_program(sys.executable, "-c", program, **options)
    assert Path("all.log").read_text() == "once\n"


def test_files_are_read_while_the_server_is_away(pq, capsys, gate):
    def count():
        lines.extend(capsys.readouterr().out.split())
        return len(lines)

    lines = []
    pq.start()
    pq.worker("--cpus", 2)
    with Client(pq.dir) as client:
        output = CallOutput(client._session)
        code = f"echo early; until [ -e {gate.path} ]; do sleep 0.02; done; echo late"
        for name in ("packed", "own files"):
            run(client, output, code, **PLACES[name])
        until(lambda: count() == 2)
        pq.kill_server()
        gate.open()
        until(lambda: count() == 4)
        output.close()
    assert lines == ["early", "early", "late", "late"]


@everywhere
def test_an_executor_shows_a_calls_output_before_its_result_but_not_again(client, capsys, place):
    def say(text):
        print(text, end="")
        print(text, file=sys.stderr)

    Path("all.out").write_text("old\n")
    for expected in ("one\ntwo\n", ""):
        with client.executor(show_output=True, key=os.getcwd(), **place) as pool:
            for text, priority in (("one", 1), ("two", 2)):
                pool.options(priority=priority).submit(say, text).result()
            assert capsys.readouterr() == (expected, expected)


@pytest.mark.parametrize("option", [{"stdout": "none"}, {"stderr": "/dev/null"}])
def test_discarded_output_is_refused(client, option):
    with pytest.raises(Refused, match=r"Leave out std... or show_output"):
        client.executor(show_output=True, **option)
