"""`pq alloc check` and `pq init`, where they need no cluster."""

import re

import pytest

from pilot.queuefile.keys import QUEUE_KEYS
from pilot.queuefile.parse import parse_config
from tests.support import REPOSITORY

EXAMPLES = REPOSITORY / "examples"


def test_check_gives_every_key_in_bytes_and_seconds_and_changes_nothing(pq):
    (pq.cwd / "q.yaml").write_text("queues: {q: {backend: slurm, walltime: 2h, mem: 1K, nodes: 2}}")
    queue = pq.json("alloc", "check", "q.yaml")["queues"]["q"]
    assert list(queue) == list(QUEUE_KEYS)
    assert (queue["walltime"], queue["mem"], queue["nodes"]) == (7200, 1024, [2])
    assert not pq.dir.exists()


def test_check_shows_a_command_for_each_size_and_on_request_the_script(pq):
    brief = pq("alloc", "check", EXAMPLES / "queues/slurm.yaml").stdout
    assert re.findall(r"sbatch .* --nodes=(\d) .*--gres=gpu:4", brief) == ["1", "2"]
    assert "srun " not in brief and "hyperthreads" not in brief
    shown = pq("alloc", "check", "--full", EXAMPLES / "queues/slurm.yaml").stdout
    assert "srun " in shown and "hyperthreads" in shown
    assert "--tag a100 --resource scratch_gb=500" in shown


@pytest.mark.parametrize(
    ("backend", "option"), [("slurm", "--time-min=10"), ("pbs", "min_walltime=00:10:00")]
)
def test_check_shows_durations_with_units_and_the_shortest_walltime(pq, backend, option):
    keys = "walltime: 2h, min_walltime: 10m, buy_ahead: 20m, grace: 2m"
    pq.write_queues(f"queues: {{q: {{backend: {backend}, {keys}}}}}\nserver: {{keep: 3d}}")
    shown = pq("alloc", "check").stdout
    written = re.findall(r"^  (?:min_walltime|buy_ahead|grace|keep) +(.*)", shown, re.MULTILINE)
    assert written == ["10m", "20m", "2m", "3d"]
    assert option in shown


def test_check_shows_the_server_s_counters_and_notify_line(pq):
    pq.write_queues("server:\n  resources: {abaqus: 10, db: 0.5}\n  notify: cat >> ~/events")
    shown = pq("alloc", "check").stdout
    assert "  resources        abaqus=10, db=0.5\n  notify           cat >> ~/events\n" in shown
    assert pq.json("alloc", "check")["server"]["resources"] == {"abaqus": 10, "db": 0.5}


def test_check_refuses_a_bad_file_in_one_line(pq):
    pq.write_queues("queues:\n  q:\n    backnd: local\n")
    done = pq("alloc", "check", code=2)
    assert (done.stdout, done.stderr) == (
        "",
        f"error: {pq.dir}/queues.yaml, line 3: 'backnd' is not a key of queue 'q'. "
        "Did you mean 'backend'?\n",
    )


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("queues/*.yaml")), ids=lambda path: path.name)
def test_the_example_files_are_valid(pq, path):
    assert "is valid" in pq("alloc", "check", path).stderr


def test_the_manual_s_files_are_valid():
    blocks = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY / "docs/queues.md").read_text(), re.DOTALL
    )
    assert blocks
    assert all(parse_config(block, "queues.md").queues for block in blocks)


def test_the_manual_s_notify_lines_are_valid():
    text = (REPOSITORY / "docs/unattended.md").read_text()
    blocks = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert blocks
    assert all(parse_config(block, "unattended.md").server.notify for block in blocks)


def test_init_never_writes_over_a_file(pq):
    pq.write_queues("mine")
    assert "exists already" in pq("init", code=2).stderr
    assert (pq.dir / "queues.yaml").read_text() == "mine"
