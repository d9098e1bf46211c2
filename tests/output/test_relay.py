"""Output from a worker that lacks the job's folder goes through the server."""

import random

import psutil
from hypothesis import given
from hypothesis import strategies as st

from pilot.output import relay
from pilot.output.plain import Mode
from pilot.output.sender import RemoteFile, Sender
from pilot.protocol import wire
from tests.cluster.conftest import lab, pq
from tests.support import until

__all__ = ["lab", "pq"]


def serve(*requests):
    return relay.receive(wire.unpack(wire.pack(requests)))


@given(st.lists(st.binary(min_size=1) | st.sampled_from(["answer", "lose call", "lose answer"])))
def test_every_byte_arrives_once_whatever_is_lost(tmp_path_factory, steps):
    folder, calls = tmp_path_factory.mktemp("relay"), []
    sender = Sender(calls.append, str(folder))
    sender.connected()
    ((inode, size),) = serve(relay.FileOperation(relay.OPEN, str(folder / "out"), Mode.FRESH.value))
    file = RemoteFile(sender, str(folder / "out"), inode, size)
    for step in [*steps, "answer", "answer"]:
        if isinstance(step, bytes):
            file.append(step)
        elif calls and step == "answer":
            sender.answered(serve(*calls.pop()))
        elif calls:
            requests = calls.pop()
            if step == "lose answer":
                serve(*requests)
            sender.disconnected()
            sender.connected()
        sender.flush()
    assert (folder / "out").read_bytes() == b"".join(s for s in steps if isinstance(s, bytes))
    assert sender.backlog == 0


def test_a_superseded_attempt_is_fenced_off(tmp_path):
    path = str(tmp_path / "out")
    ((old, _),) = serve(relay.FileOperation(relay.OPEN, path, Mode.FRESH.value))
    serve(relay.FileOperation(relay.WRITE, path, 0, old, 0, b"old "))
    ((new, size),) = serve(relay.FileOperation(relay.OPEN, path, Mode.FENCE.value))
    serve(relay.FileOperation(relay.WRITE, path, 0, old, 4, b"late"))
    serve(relay.FileOperation(relay.WRITE, path, 0, new, size, b"new"))
    assert (tmp_path / "out").read_text() == "old new"


def test_a_real_worker_without_the_folder_even_across_a_restart(pq, lab, tmp_path):
    pq.start()
    lab("on", "cn1", "tee", "/run/access", input=pq("server", "access").stdout)
    blob = random.Random(1).randbytes(40 << 20)
    lab("on", "cn1", "sh", "-c", "cat >/run/blob", input=blob, text=False)
    lab("on", "cn1", "mount", "-t", "tmpfs", "hidden", tmp_path)
    pq.worker("--cpus", 2, "--access", "/run/access", host="cn1", cwd="/")

    script = "echo before; until [ -e /run/go ]; do sleep 0.1; done; cat /run/blob; echo bad >&2"
    single = pq.submit("sh", "-c", script)
    array = pq.submit("--array", "1-200", "printf", r"%s\0\377", "{task}")
    pq("wait", array)
    assert pq("logs", array, text=False).stdout == b"".join(b"%d\0\xff" % n for n in range(1, 201))
    assert len(list((pq.cwd / f"pq-{array}").iterdir())) == 2

    until(lambda: pq("logs", single).stdout == "before\n")
    server = psutil.Process(pq.json("server", "status")["pid"])
    worker = psutil.Process(pq.json("worker", "list")[0]["pid"])
    # The next task runs where the folder is, at once, and must find all of the output.
    pq.worker("--cpus", 1, "--alloc", "here")
    copy = pq.submit("--alloc", "here", "--after", single, "cp", f"pq-{single}.out", "copy")
    server.kill()
    lab("on", "cn1", "touch", "/run/go")
    until(lambda: not worker.children(), what="the task's end")
    pq("server", "start")
    pq("wait", copy)
    copied = (pq.cwd / "copy").read_bytes()
    assert (len(copied), hash(copied)) == (7 + len(blob), hash(b"before\n" + blob))
    assert pq("logs", single, "--stderr").stdout == "bad\n"

    (pq.cwd / "file").touch()
    assert "Not a directory" in pq("run", "--stdout", "file/out", "true", code=1).stderr

    script = 'echo "ERROR: in $PQ_ATTEMPT"; echo bye >&2; exit 1'
    for options in ((), ("--array", 1)):
        failed = pq.submit("--retries", 1, *options, "sh", "-c", script)
        pq("wait", failed, code=1)
        assert pq.json("why", failed)["summary"].endswith("stdout says:\n  ERROR: in 2")
        assert pq("logs", failed, "--attempt", 1).stdout == "ERROR: in 1\n"
