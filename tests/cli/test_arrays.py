import json

import pytest

from tests.cli.helpers import HOSTILE, counts, gated, most_at_once, until_counts


def test_ranges(shared):
    done = shared("run", "--array", "1-3,10-30:10", "--", "echo", "n={task}")
    assert sorted(done.stdout.split()) == sorted(f"n={n}" for n in (1, 2, 3, 10, 20, 30))


@pytest.mark.parametrize(
    "saved",
    [
        "a b\ncafé\n".encode(),
        "a b  \r\n\r\ncafé".encode("utf-8-sig"),
        "a b\r\ncafé\r\n".encode("utf-16"),
    ],
)
def test_lines_however_they_were_saved(shared, saved):
    (shared.cwd / "lines").write_bytes(saved)
    job = shared.submit("--each-line", "lines", "printf", "[%s]", "{task}:{entry}")
    shared("wait", job)
    assert shared("logs", job, encoding="utf-8").stdout == "[0:a b][1:café]"


def test_json_items_reach_tasks_as_text(shared):
    items = [{"rate": 0.1}, HOSTILE, [1, None]]
    (shared.cwd / "items.json").write_text(json.dumps(items, indent=1), "utf-16", newline="\r\n")
    job = shared.submit("--from-json", "items.json", "printenv", "PQ_ENTRY")
    shared("wait", job)
    assert list(map(json.loads, shared("logs", job).stdout.splitlines())) == items
    assert not (shared.cwd / "pwned").exists()


def test_a_bad_list_is_refused_with_its_file_and_line(pq):
    (pq.cwd / "items.json").write_text("[\n1\n2]")
    said = pq("submit", "--from-json", "items.json", "true", code=2).stderr
    assert "--from-json items.json: line 3" in said


def test_an_entry_is_never_shell_code(shared):
    entry = "$(touch pwned); 'x' \"y\" {task}"
    done = shared("run", "--each-line", "-", "printf", "%s|", "{entry}", input=entry)
    assert done.stdout == f"{entry}|"
    done = shared("run", "--each-line", "-", "sh", "-c", "echo {entry}", input=entry)
    assert done.stdout == "{entry}\n"
    assert "$PQ_ENTRY" in done.stderr
    assert not (shared.cwd / "pwned").exists()


def test_max_parallel(shared):
    script = "echo + >>log; while [ ! -e go ]; do sleep 0.05; done; echo - >>log"
    job = shared.submit("--array", "1-12", "--max-parallel", 3, "sh", "-c", script)
    until_counts(shared, job, running=3)
    assert "--max-parallel" in shared("why", job).stdout
    (shared.cwd / "go").touch()
    shared("wait", job)
    assert most_at_once((shared.cwd / "log").read_text().split()) <= 3


def test_max_per_node_means_per_node(pq):
    pq.start("queues: {pair: {backend: local, nodes: 2, cpus: 8, max_allocations: 1}}")
    job = pq.submit("--array", "1-12", "--max-per-node", 4, *gated("go"))
    until_counts(pq, job, running=8, waiting=4)
    assert [worker["tasks"] for worker in pq.json("worker", "list")] == [4, 4]
    (pq.cwd / "go").touch()
    pq("wait", job)


def test_max_fails_cancels_the_rest(shared):
    job = shared.submit("--array", "1-50", "--max-fails", 2, "--max-parallel", 1, "false")
    assert "2 failed, 48 canceled" in shared("wait", job, code=1).stderr
    assert {t["reason"] for t in shared.json("tasks", job, "--state", "canceled")} == {"max_fails"}


def test_one_task_is_canceled_alone(shared):
    job = shared.submit("--array", "1-3", *gated("go"))
    shared("cancel", f"{job}.2")
    (shared.cwd / "go").touch()
    shared("wait", job, code=1)
    assert counts(shared, job) == {
        "waiting": 0,
        "running": 0,
        "finished": 2,
        "failed": 0,
        "canceled": 1,
    }
    assert shared.task(f"{job}.2")["reason"] == "user"
