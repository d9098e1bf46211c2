"""Entries reach their tasks as they were given, and endless ones are refused."""

import os

import pytest

NAMES = [
    *("Müller".encode(), "数据".encode(), b"old\xe9", b"a  b\tc", b"-n", b"1.10"),
    *(b"$(x) `y` 'z\" *", rb"\1\g<0>", b"{task}{entry}{hostfile}%s", "a\u2028b\x0cc".encode()),
]
RECORD = 'printf "%s\\n" "$PQ_ENTRY" "$1" "$GIVEN" "${PWD##*/}" >seen'


@pytest.mark.parametrize("names", [NAMES, [b"old\xe9", b"plain"]], ids=["mixed", "one odd name"])
def test_a_task_gets_the_bytes_of_its_line(pq, names):
    folders = [pq.cwd / os.fsdecode(name) for name in names]
    for folder in folders:
        folder.mkdir()
    (pq.cwd / "list").write_bytes(b"\n".join(names))
    pq.start()
    pq.worker("--cpus", "4")
    options = ("--each-line", "list", "--cwd", "{entry}", "--env", "GIVEN={entry}")
    pq("wait", pq.submit(*options, "--", "sh", "-c", RECORD, "sh", "{entry}"))
    for name, folder in zip(names, folders, strict=True):
        assert (folder / "seen").read_bytes() == (name + b"\n") * 4


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pq submit --each-line /dev/zero true", "NUL"),
        ("pq submit --from-json /dev/zero true", "NUL"),
        ("yes 12345 | pq submit --each-line - true", "10,000,000 entries"),
        ("pq submit --each-line <(yes | tr -d '\\n') true", "line 1 takes over"),
        ("yes $(seq 1000) | pq submit --from-json - true", "256M"),
        ("yes $(seq 1000) | prlimit --as=200000000 pq submit --each-line - true", "memory"),
    ],
)
def test_endless_input_is_refused_under_a_memory_cap(pq, line, words):
    done = pq.run_program("prlimit", f"--as={1 << 30}", "bash", "-c", line, code=2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
