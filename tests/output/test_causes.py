"""`failures/` holds what real programs printed: Open MPI 4.1, MPICH 4.0, gfortran and LAMMPS."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.output.causes import abridged, blurred, find_cause

RECORDINGS = Path(__file__).parent / "failures"


def recorded(name):
    return (RECORDINGS / f"{name}.txt").read_text().split("<stderr>\n")


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("lammps", "ERROR: Unrecognized pair style"),
        ("openmpi-abort", "Mesh file wing.msh has no cells"),
        ("mpich-abort", "Mesh file wing.msh has no cells"),
        ("openmpi-segfault", "Signal: Segmentation fault"),
        ("mpich-segfault", "Caught signal 11"),
        ("openmpi-assert", "app: a.c:8: main: Assertion"),
        ("openmpi-bad-rank", "*** MPI_ERR_RANK"),
        ("openmpi-python", "json.decoder.JSONDecodeError"),
        ("fortran-stop", "ERROR STOP negative density"),
        ("fortran-open", "Fortran runtime error: Cannot open file"),
    ],
)
def test_real_failures(name, start):
    stdout, stderr = recorded(name)
    progress = "step 7 of 9, error = 0.25\n" * 500
    assert find_cause(stdout, stderr).line.startswith(start)
    assert find_cause("", stdout + stderr).line.startswith(start)
    assert find_cause(abridged(progress + stdout, 1024), abridged(stderr, 400)).line.startswith(
        start
    )


@pytest.mark.parametrize(
    ("stdout", "stderr", "line"),
    [
        ("ERROR: bad mesh\n" + "timing 0.1\n" * 60, "a note\n", "ERROR: bad mesh"),
        ("ERROR: retrying\n" + "fine\n" * 90, "cannot open x\n", "cannot open x"),
        ("no cells\n", "WARNING: cannot find a GPU\n", "no cells"),
        ("no cells\n", "srun: error: n1: tasks 0-3: Killed\n", "no cells"),
        ("", '  File "a", line 1\n    raise KeyError\nmine.Odd: 7\nbye\n', "mine.Odd: 7"),
        ("", "a.c:1: error: no type\nmake: *** [all] Error 1\n", "a.c:1: error: no type"),
        (
            " Error in routine f (1):\n not positive\n",
            "STOP 1\n",
            "Error in routine f (1): not positive",
        ),
        (
            "",
            "1: \x1b[31mno atoms\x1b[0m\nsrun: error: n1: task 1: Exited with exit code 1\n",
            "no atoms",
        ),
        (
            "[1798610814.345125] [n1:66 :0] mm_ep.c:171  UCX  ERROR   mm ep failed to connect\n",
            "Caught signal 11 (Segmentation fault)\n",
            "Caught signal 11 (Segmentation fault)",
        ),
    ],
)
def test_the_line_that_matters(stdout, stderr, line):
    assert find_cause(stdout, stderr).line == line
    assert find_cause(abridged(stdout, 200), stderr).line == line


@pytest.mark.parametrize(
    "echo",
    [
        "HYDU_sock_write (utils/sock/sock.c:254): write error (Broken pipe)",
        "HYDU_sock_read (utils/sock/sock.c:212): read error (Connection reset by peer)",
        "stdoe_cb (pm/pmiserv/pmip_cb.c:65): sock write error",
        "pmi_cb (pm/pmiserv/pmip_cb.c:327): assert (!closed) failed",
        "send_cmd_upstream (pm/pmiserv/pmip_pmi_v1.c:67): unable to send PMI header upstream",
        "handle_pmi_response (pm/pmiserv/pmip_cb.c:440): unable to forward PMI response",
        "fn_finalize (pm/pmiserv/pmip_pmi_v1.c:708): error sending PMI response",
    ],
)
def test_a_launcher_that_loses_its_peer_hides_no_cause(echo):
    stdout, stderr = recorded("mpich-abort")
    for who in "[proxy:0:1@cn2]", "[mpiexec@cn1]":
        assert find_cause(stdout, f"{stderr}{who} {echo}\n").line.startswith("Mesh file wing.msh")


@pytest.mark.parametrize(
    "cause",
    [
        "HYDU_create_process (utils/launch/launch.c:73): execvp error on file ./a (No such file)",
        'HYDU_sock_connect (utils/sock/sock.c:145): unable to connect from "cn2" to "cn1"',
        "match_arg (utils/args/args.c:163): unrecognized argument bind",
    ],
)
def test_a_launcher_may_itself_tell_the_cause(cause):
    stderr = f"[proxy:0:1@cn2] {cause}\n[proxy:0:1@cn2] main (pm/pmiserv/pmip.c:189): failed\n"
    assert find_cause("starting\n", stderr).line.endswith(cause)


def test_blurring_keeps_only_the_kind_of_fault():
    assert blurred("Lost 12 atoms of 'Fe' in a/b.in at -1.5e-3 for iron", "iron") == blurred(
        "Lost 7 atoms of 'Cu' in c.dat at 2 for copper", "copper"
    )
    assert blurred("Lost 12 atoms") != blurred("Lost 12 bonds")
    assert blurred("a.KeyError: 1") != blurred("a.ValueError: 1")


@given(st.lists(st.text(max_size=400) | st.sampled_from(recorded("openmpi-python")[1].split("\n"))))
def test_any_text_is_abridged_to_a_bounded_size(lines):
    short = abridged("\n".join(lines), 500)
    cause = find_cause(short, "")
    assert len(short) < 2100
    assert cause is None or len(cause.line) <= 300
