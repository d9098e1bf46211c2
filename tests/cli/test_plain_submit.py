"""Most submits start without click. They must mean the same as with it."""

import subprocess
import sys

from hypothesis import event, given, settings
from hypothesis import strategies as st

from pilot.cli import job_command
from pilot.cli.commands.submit import submit
from pilot.cli.job_options import read_plain
from pilot.model.options import KEYWORDS, spelled

OPTIONS = st.sampled_from([*map(spelled, KEYWORDS), "--file", "--cpu", "-h", "-n"])
VALUES = st.sampled_from(["", "1", "a=b", "-", "--", "-5", "/", "a b", "--hold"])
PIECES = st.one_of(
    st.tuples(OPTIONS, VALUES),
    st.tuples(OPTIONS),
    st.tuples(VALUES),
    st.tuples(OPTIONS, VALUES).map(lambda pair: ("=".join(pair),)),
)
# Ends as the command would, and then prints the modules that it has loaded.
LISTING = """
import sys
try:
    {}
finally:
    print(*sys.modules)
"""


@settings(max_examples=500)
@given(st.lists(PIECES, max_size=4).map(lambda pieces: [word for each in pieces for word in each]))
def test_a_plain_command_line_is_read_as_click_reads_it(arguments):
    plain = read_plain(arguments)
    event(f"plain: {plain is not None}")
    if plain is not None:
        values = submit.make_context("submit", list(arguments)).params
        assert plain == (values.pop("words"), job_command.given(values))


def modules_after(pq, code, *arguments):
    command = [sys.executable, "-c", LISTING.format(code), *arguments]
    done = subprocess.run(command, env=pq.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_a_submit_loads_nothing_slow(pq):
    pq("server", "start")
    code = "from pilot.cli.main import main; main()"
    loaded = modules_after(pq, code, "submit", "--cpus", "1", "--hold", "--no-check", "true")
    assert "pilot.client.submission" in loaded
    assert not loaded & {"click", "dataclasses", "inspect", "logging", "subprocess", "yaml"}
