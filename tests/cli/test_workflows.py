"""Workflow files and the options for campaigns, against a real server."""

import pytest

FLOW = """
sum:
  command: sh -c 'cat square.1 square.2 square.3'
  after: square
square:
  command: [sh, -c, 'echo $(($(cat n.$PQ_TASK_ID) * $(cat n.$PQ_TASK_ID))) > square.$PQ_TASK_ID']
  array: 1-3
  after_each: count
count:
  command: echo {task}
  array: 1-3
  stdout: n.{task}
"""


def test_a_workflow_runs_once_under_its_key(shared):
    (shared.cwd / "squares.yaml").write_text(FLOW)
    done = shared("submit", "--file", "squares.yaml", "--key", "squares")
    total, square, count = done.stdout.split()
    assert done.stderr.splitlines()[1] == f"Job {square} is square, in @squares."
    shared("wait", "@squares")
    assert shared("logs", total).stdout == "1\n4\n9\n"
    assert shared("submit", "--file", "squares.yaml", "--key", "squares").stdout == done.stdout
    changed = shared("submit", "--file", "squares.yaml", "--key", "squares", "--cpus", 2, code=2)
    assert "squares.yaml, line 9: in count, --key" in changed.stderr

    parents = ("--after", f"{square}.2,@squares", "--after-any", "name:squar?")
    later = shared("run", *parents, "--after-each", count, "--array", "1-3", "cat", "square.{task}")
    assert sorted(later.stdout.split()) == ["1", "4", "9"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("after: a.9", "line 1: in b, the job 'a' has no task 9"),
        ("after_each: a", "line 3: in b, --after-each needs"),
    ],
)
def test_what_the_server_refuses_has_its_line_and_leaves_no_job(shared, line, said):
    before = shared.submit("true")
    text = f"b:\n  command: 'true'\n  {line}\na: {{command: 'true', array: 1-2}}"
    assert said in shared("submit", "--file", "-", input=text, code=2).stderr
    assert shared.submit("true") == before + 1


def test_a_task_takes_another_way_where_the_first_cannot_run(shared):
    script = "#!/bin/sh\n#PQ --tag absent --or 'tag= cpus=3'\necho $PQ_CPUS\n"
    assert shared("run", input=script).stdout == "3\n"


def test_a_script_s_licence_and_mail_follow_the_server_s_settings(pq):
    pq.start("queues: {}\nserver: {resources: {abaqus: 4}, notify: 'cat > /dev/null'}")
    script = "#!/bin/sh\n#SBATCH --mail-type=END -L abaqus:%d\n"
    assert "ignored" not in pq("submit", input=script % 4).stderr
    assert "abaqus" in pq("submit", input=script % 5, code=2).stderr
