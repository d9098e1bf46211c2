"""`pq top`, on a pseudo-terminal."""

import contextlib
import os
import re
import signal
import subprocess

import pytest

from pilot import Client
from pilot.cli.top.columns import workers_use
from tests.cli.emulator import DOWN, END, ENTER, ESCAPE, HOME, PAGE_DOWN, PAGE_UP, Top
from tests.cli.helpers import HOSTILE, counts, gated, until_counts
from tests.support import until

COLOUR = re.compile(rb"\x1b\[(\d+;)*[349]\d[;m]")


@contextlib.contextmanager
def frozen(pq):
    pid = pq.json("server", "status")["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def opened(pq, job, **options):
    """With this job selected in the listing of all jobs."""
    top = Top(pq, **options)
    top.expect("q quits")
    top.press(f":{job}{ENTER}", rf"All jobs(?s:.*)^> *{job} ")
    return top


@pytest.mark.parametrize("way", ["q", "\x03", signal.SIGTERM])
def test_it_is_live_and_restores_the_terminal(shared, way):
    top = Top(shared)
    top.expect("q quits")
    job = shared.submit("--name", "newcomer", "--cpus", 2, "--mem", "1G", *gated("go"))
    top.expect(rf"{job} +newcomer +running .* [\d.?]+/2 +\S+/1G")
    assert COLOUR.search(top.raw)
    if way == signal.SIGTERM:
        top.process.send_signal(way)
    top.finish(way if isinstance(way, str) else "")


def test_without_a_terminal_it_prints_once_and_no_command_imports_its_library(shared):
    shared.submit("--name", "newcomer", "true")
    for words in ("top", "status", "--help"):
        done = shared(words, env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert "click" in done.stderr
        assert "prompt_toolkit" not in done.stderr
        assert ("newcomer" in done.stdout) == (words != "--help")


def test_it_can_be_watched_without_a_keyboard(shared):
    top = Top(shared, stdin=subprocess.DEVNULL)
    top.expect("q quits")
    top.process.terminate()
    top.finish("")


def test_warnings_show_at_any_size_and_in_plain_terminals(pq):
    pq.start()
    pq.worker("--cpus", 1)
    pq.submit("--name", "計算é", "--tag", "absent", "--no-check", "true")
    env = {"NO_COLOR": "1", "PYTHONIOENCODING": "ascii"}
    top = Top(pq, columns=80, lines=24, env=env)
    top.expect(r"^! .*[Jj]ob 1(?s:.*)^> +1 +\?{5} +waiting .*cannot run: see `pq why 1`")
    top.resize(40, 8)
    top.expect(r"^! .*[Jj]ob 1(?s:.*)^> +1 (?s:.*)q quits", absent="Server")
    for size in (1, 1), (3, 2), (12, 5):
        top.resize(*size)
        top.press("2?jq345o2dc /x\r1")
        top.read(0.1)
    top.resize(120, 40)
    top.expect(r"^Server (?s:.*)^! ")
    top.finish()
    assert top.raw.isascii()
    assert not COLOUR.search(top.raw)


def test_a_confirmation_stays_with_its_job_while_rows_move(shared):
    first, second = (shared.submit("--name", name, *gated("go")) for name in ("one", "two"))
    top = opened(shared, second)
    top.press("c", rf"Cancel job {second} \(two: \w+\)\? y/n")
    top.press("n", "q quits")
    top.press("\x1b[200~cy\x1b[201~jc", rf"Cancel job {first} \(one")  # a paste is no command
    third = shared.submit("--name", "three", *gated("go"))
    top.expect(rf"^ +{third} +three(?s:.*)^> *{first} +one(?s:.*)Cancel job {first} ")
    top.press("y", f"Canceled 1 task of job {first}")
    states = [job["state"] for job in shared.json("jobs", first, second, third)]
    assert [state == "canceled" for state in states] == [True, False, False]
    top.finish("q")


def test_a_page_s_confirmation_counts_the_calls_that_its_job_has_got_since(shared):
    with Client(dir=shared.dir) as client, client.executor(name="calls") as pool:
        pool.submit(abs, 1).result()
        job = shared.json("jobs", "last")[0]["id"]
        top = opened(shared, job)
        top.press(ENTER, rf"^{job}\.0 +calls +finished")
        pool.submit(abs, 2).result()
        until(lambda: "2 finished" in top.press("nc", rf"Cancel job {job} .*")[0])
        top.finish()


def test_a_retry_takes_the_script_as_it_is_and_shows_a_refusal(shared):
    script = shared.cwd / "job.sh"
    header = "#!/bin/sh\n#SBATCH -o out -e err --open-mode=append\n"
    script.write_text(header + "echo before; echo boom >&2; exit 3\n")
    job = shared.submit("job.sh")
    shared("wait", job, code=None)
    top = opened(shared, job)
    top.press(ENTER, r"failed on .* exit code 3(?s:.*)^before")
    top.press("e", r"Details\nboom")
    top.press("d", "^Folder")
    top.press("w", "pq retry")
    script.write_bytes(b"#!/bin/sh\r\n")
    top.press("ory", f"Could not retry job {job}. (?s:.*)dos2unix")
    script.write_text(header + "echo after\n")
    top.press("ry", f"1 task of job {job} will run again. Job {job} takes")
    top.expect(r"attempt 1 ---\nbefore\n--- .* attempt 2 ---\nafter")
    top.press("q", "All jobs")
    top.finish("q")


def test_tasks_of_an_array_are_filtered_opened_and_canceled(shared):
    code = 'echo "I am $PQ_TASK_ID"; [ $PQ_TASK_ID != 3 ] || exit 1; exec sleep 600'
    job = shared.submit("--array", "1-1000000", "--max-parallel", 4, "sh", "-c", code)
    until_counts(shared, job, running=4, failed=1)
    top = opened(shared, job)
    top.press(ENTER, rf"^>{job}\.1 +running")
    top.press(END, rf"^>{job}\.1000000 +waiting")
    top.press(PAGE_UP * 10, rf"^>{job}\.999750 ")  # further than what it had fetched
    top.press(f":500000{ENTER}", rf"^>{job}\.500000 ")
    top.press(f"/failed{ENTER}", rf"^>{job}\.3 +failed", absent=rf"{job}\.4")
    top.press(ENTER, "^I am 3", absent="I am [^3]")
    top.press(ESCAPE, "Filter failed")
    top.press(ESCAPE, rf"^>{job}\.1 ")
    top.press("jc", rf"Cancel task {job}\.2 ")
    top.press("y", rf"^>{job}\.2 +canceled")
    assert counts(shared, job)["canceled"] == 1
    top.press("4", r"^> +\d+ .* running .*/4/8 ")
    top.press(ENTER, rf"Running tasks on worker(?s:.*)^>{job}\.1 .*\n {job}\.4 ")
    top.finish("q")


def test_a_log_follows_is_bounded_and_cannot_disturb_the_screen(shared):
    job = shared.submit("--name", HOSTILE, "--stdout", "log", *gated("go"))
    path = shared.cwd / "log"
    until(path.exists)
    os.truncate(path, 1 << 40)  # sparse: reading it all would never end

    def write(data):
        with path.open("ab") as file:
            file.write(data)

    write(b"".join(b"\nline %d" % n for n in range(100)))
    write(b"\n\x1b[31mred\x1b[0m <b>[b]\x1b[2J\x1b]0;title\x07\xff\n10%\r99%\r")
    top = opened(shared, job)
    top.press(ENTER, "^" + re.escape(r"red <b>[b]\x1b[2J\x1b]0;title\x07\xff") + "\n99%")
    assert top.screen.title == ""
    write(b"\nnewer\n")
    top.expect("^newer")
    top.press(PAGE_UP, "Paused", absent="newer")
    write(b"newest\n")
    top.press(HOME, f"only the end. `pq logs {job}`")
    top.press(END, "^newest", absent="Paused")
    path.write_text("anew\n")
    top.expect("^anew", absent="newest")
    top.press("c", re.escape(HOSTILE[:20]))
    top.finish()


def test_it_goes_on_while_the_server_is_frozen_or_away(pq):
    pq.start("queues: {idle: {backend: local, cpus: 1}}")
    with Client(dir=pq.dir) as client:
        client.submit_many(
            [{"command": ["true"], "name": f"n{n}x", "hold": True} for n in range(1, 501)]
        )
    top = opened(pq, 500)
    top.press(f"/n7{ENTER}", "^> +79 +n79x")
    top.press(ESCAPE, "^> *500 ")
    top.press(PAGE_DOWN, "^> *474 ")
    with frozen(pq):
        top.expect("Out of date. The server has not answered")
        top.press(DOWN, "^> *473 ")
        top.press("cy", "Waiting for the server to cancel job 473")
    top.expect("^> *473 +n473x +canceled", absent="Out of date")
    pq.kill_server()
    top.expect("Out of date. .*server")
    top.press("ry", "Could not retry job 473")
    pq("server", "start")
    pq("cancel", 472)
    top.expect("^> *473 .*\n +472 +n472x +canceled", absent="Out of date")
    top.press("5", "^>idle +active")
    top.press("o", "has bought no allocation")
    top.press("?", "Keys and figures")
    top.finish()


def test_it_quits_at_once_from_a_frozen_server_and_tells_what_is_unanswered(shared):
    job = shared.submit(*gated("go"))
    top = opened(shared, job)
    with frozen(shared):
        top.press("cy", f"Waiting for the server to cancel job {job}")
        top.finish("q")
    assert f"had not answered the cancel of job {job}".encode() in top.raw


def test_the_figures_of_use_are_never_a_guess():
    def shown(*uses):
        offer = {"tasks": 1, "cpus": 8, "cpus_used": 2, "gpus": 1, "gpus_used": 0.5, "mem": 4 << 30}
        cells = workers_use([offer | {"use": use} for use in uses]).values()
        return ["".join(piece.text for piece in cell) for cell in cells]

    use = {"cpus": 1.5, "mem": 1 << 30, "gpu": 0.0, "gpu_mem": None}
    assert shown(use) == ["1.5/2/8", "1G/4G", "0%/50%/100%", "?"]
    assert shown(None) == ["?/2/8", "?/4G", "?/50%/100%", "?"]
    assert shown(use, None) == ["1.5+/4/16", "1G+/8G", "0%+/100%/200%", "?"]
