"""Most submits start without click. They must mean the same as with it."""

import os
import signal
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from pilot.cli import job_command
from pilot.cli.commands.submit import submit
from pilot.cli.job_options import read_plain
from pilot.client.command import submission_for
from pilot.client.quick_channel import QuickChannel
from pilot.model.options import KEYWORDS, spelled
from pilot.protocol.claims import latest_claim
from pilot.protocol.folder import Folder

OPTIONS = st.sampled_from([*map(spelled, KEYWORDS), "--file", "--cpu", "-h", "-n"])
VALUES = st.sampled_from(["", "1", "a=b", "-", "--", "-5", "/", "a b", "--hold"])
PIECES = st.one_of(
    st.tuples(OPTIONS, VALUES),
    st.tuples(OPTIONS),
    st.tuples(VALUES),
    st.tuples(OPTIONS, VALUES).map(lambda pair: ("=".join(pair),)),
)


@settings(max_examples=500)
@given(st.lists(PIECES, max_size=4).map(lambda pieces: [word for each in pieces for word in each]))
def test_a_plain_command_line_is_read_as_click_reads_it(arguments):
    plain = read_plain(arguments)
    if plain is not None:
        values = submit.make_context("submit", list(arguments)).params
        assert plain == (values.pop("words"), job_command.given(values))


def test_a_python_without_ctypes_submits_too(pq):
    pq("server", "start")
    code = "import sys; sys.modules['ctypes'] = None; from pilot.cli.main import main; main()"
    command = [sys.executable, "-c", code, "submit", "--hold", "--no-check", "true"]
    assert subprocess.check_output(command, env=pq.env, text=True) == "1\n"


def test_after_the_server_is_killed_the_request_goes_to_the_next(pq, monkeypatch):
    pq("server", "start")
    monkeypatch.setenv("PQ_HOST", "127.0.0.1")
    with QuickChannel(Folder(pq.dir)) as channel:
        submission, _ = submission_for(channel, ("true",), {"hold": True, "no_check": True})
        assert submission.send()["jobs"] == (1,)
        os.kill(latest_claim(channel.folder).pid, signal.SIGKILL)
        assert submission.send()["jobs"] == (2,)
        assert channel.channel.connect()["epoch"] == 2
