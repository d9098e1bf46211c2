"""Shells that are not as tidy as a terminal's."""

import subprocess

import pytest


def in_shell(pq, script):
    return subprocess.run(
        ["sh", "-c", script], cwd=pq.cwd, env=pq.env, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("pq submit --each-line - true <&-", "--each-line"),
        ("pq worker start --access - <&-", "not an access file"),
        ("mkdir a; cd a; rmdir ../a; pq submit true", "current folder no longer exists"),
        ("mkdir a; cd a; rmdir ../a; pq alloc load q.yaml", "current folder no longer exists"),
    ],
)
def test_a_closed_input_or_a_removed_folder_gets_one_line(shared, script, said):
    done = in_shell(shared, script)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert said in line


def test_accents_in_an_ascii_locale(pq):
    pq.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    pq.cwd /= "mon été"
    pq.cwd.mkdir()
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    assert pq("run", "sh", "-c", "echo é; echo à >&2; false", code=1).stdout == "é\n"
    assert "à" in pq("why", "last").stdout
