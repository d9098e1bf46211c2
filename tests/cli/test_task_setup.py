"""A task's input, folder, umask, limits, signal and grace."""

import stat
import subprocess

import pytest

from pilot.model.scratch import scratch_used
from tests.support import until


def test_input_from_a_file_for_each_task(shared):
    for name in "ab":
        (shared.cwd / f"{name}.in").write_text(f"of {name}\n")
    done = shared("run", "--each-line", "-", "--stdin", "{entry}.in", "cat", input="a\nb\n")
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["of a", "of b"], "")
    done = shared("run", "--stdin", "missing", "cat", code=1)
    assert "Cannot read" in done.stderr and shared.task("last")["reason"] == "launch"


def test_pq_s_own_input_is_stored_for_every_attempt(shared):
    script = "wc -l; [ $PQ_ATTEMPT = 2 ]"
    done = shared("run", "--retries", 1, "--stdin", "-", "sh", "-c", script, input="1\n2\n3\n")
    assert done.stdout == "3\n3\n"
    large = shared("submit", "--stdin", "-", "cat", input="x" * (17 << 20), code=2)
    assert "over the limit of 16M" in large.stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("--stdin - --each-line - cat", "a"),
        ("--stdin /dev/stdin --each-line - cat", "a"),
        ("--stdin - --from-json /dev/fd/0 cat", "[1]"),
        ("--stdin /dev/stdin -", "cat"),
        ("", "#PQ --stdin /dev/stdin\ncat"),
    ],
)
def test_input_has_one_reader_under_any_name(shared, words, text):
    assert "needed twice" in shared("submit", *words.split(), input=text, code=2).stderr


def test_input_that_comes_after_the_submit_is_named_too(shared):
    writer = "until [ -e up ]; do sleep 0.1; done; echo a; touch sent"
    task = "touch up; until [ -e sent ]; do sleep 0.1; done"
    done = shared.run_program("sh", "-c", f"{{ {writer}; }} | pq run sh -c '{task}'")
    assert done.stderr.count("--stdin -") == 1


def test_input_that_waits_is_left_alone_and_named(shared):
    (shared.cwd / "lines").write_text("a\nb\n")
    for loop in ("{ %s; } <lines", "cat lines | { %s; }"):
        done = shared.run_program("sh", "-c", loop % "while read x; do pq run echo $x; done")
        assert done.stdout == "a\nb\n"
        assert done.stderr.count("--stdin -") == 1  # nothing is left to wait for the second
    assert not shared("run", "true", stdin=subprocess.DEVNULL).stderr
    assert "nothing to do" in shared("run", "bash", stdin=subprocess.DEVNULL).stderr


def test_each_task_has_its_own_folder_and_variables(shared):
    for name in "ab":
        (shared.cwd / "run" / name).mkdir(parents=True)
    options = ("--each-line", "-", "--cwd", "run/{entry}", "--env", "SEED=n {task} ${task}")
    script = 'echo "$(basename $PWD) $(basename $(pwd -P)) $SEED"'
    expected = ["a a n 0 ${task}", "b b n 1 ${task}"]
    for output in ((), ("--stdout", "log")):
        done = shared("run", *options, *output, "sh", "-c", script, input="a\nb\n")
        assert sorted(done.stdout.splitlines()) == expected
    assert (shared.cwd / "run" / "b" / "log").read_text() == f"{expected[1]}\n"
    assert len(list((shared.cwd / "run").glob("pq-*"))) == 2
    assert "has no value" in shared("submit", "--env", "A={entry}", "true", code=2).stderr


def test_braces_in_the_current_folder_are_part_of_its_name(shared):
    here = shared.cwd / "{task}{entry}"
    (here / "3").mkdir(parents=True)
    for options, folder in ((("--env", "A={task}"), here), (("--cwd", "./{task}"), here / "3")):
        assert shared("run", "--array", 3, *options, "pwd", cwd=here).stdout == f"{folder}\n"


@pytest.mark.parametrize(("umask", "mode"), [("077", 0o600), ("002", 0o664)])
@pytest.mark.parametrize("array", ["", "--array 1"])
def test_the_submitter_s_umask_holds_for_the_output_too(shared, umask, mode, array):
    done = shared.run_program("sh", "-c", f"umask {umask}; pq run {array} sh -c 'umask; : >made'")
    assert done.stdout == f"0{umask}\n"
    files = [path for path in shared.cwd.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}


def test_the_submitter_s_limits_apply_and_leave_the_worker_alone(shared):
    lowered = "ulimit -Sn 40; ulimit -St 7; ulimit -Sv 4000000; ulimit -Ss 512"
    show = "pq run bash -c 'ulimit -Sn; ulimit -St; ulimit -Sv; ulimit -Ss'"
    assert shared.run_program("bash", "-c", f"{lowered}; {show}").stdout == "40\n7\n4000000\n512\n"
    own = shared.run_program("bash", "-c", "ulimit -Sn; ulimit -St; ulimit -Sv; ulimit -Ss")
    assert shared.run_program("bash", "-c", show).stdout == own.stdout


def test_a_login_node_s_caps_stay_there(pq):
    capped = "ulimit -St 1800; pq server start; pq run bash -c 'ulimit -St'"
    pq.write_queues("queues: {}")
    pq.run_program("bash", "-c", capped.rpartition("; pq run")[0])
    pq.worker("--cpus", 1)
    assert pq.run_program("bash", "-c", capped).stdout == "unlimited\n"


def test_a_waiting_job_keeps_its_limit_if_a_later_server_has_it_too(pq):
    pq.start()
    line = "ulimit -Sn 102; pq submit bash -c 'ulimit -Sn'; pq server restart"
    pq.run_program("bash", "-c", line)
    pq.worker("--cpus", 1)
    pq("wait", "last")
    assert pq("logs", "last").stdout == "102\n"


def test_a_scratch_variable_that_nothing_sets_is_warned_of(shared):
    def warnings(*options, code="echo $SCRATCHDIR/*"):
        return shared("run", *options, "--stdout", "none", "sh", "-c", code).stderr.count(
            "means /*"
        )

    assert warnings() == 1
    assert warnings("--env", "SCRATCHDIR=/nowhere") == 0
    assert warnings(code="SCRATCHDIR=/nowhere; echo $SCRATCHDIR/*") == 0
    assert warnings(code="echo ${SCRATCHDIR:-/nowhere}/*") == 0
    assert warnings(code="export SCRATCHDIR=${SCRATCHDIR:-/nowhere}; echo $SCRATCHDIR/*") == 0
    assert warnings(code='echo "SCRATCHDIR=$SCRATCHDIR"') == 1
    assert warnings(code="export SCRATCHDIR=$SCRATCHDIR/mine") == 1


def test_the_scratch_warning_finds_a_script_and_an_empty_value(shared):
    (shared.cwd / "job.sh").write_text("echo $SCRATCHDIR/*")
    for words in (["job.sh"], ["bash", "-eo", "pipefail", "job.sh"]):
        for options in ((), ("--env", "SCRATCHDIR=")):
            done = shared("run", *options, *words, env={"SCRATCHDIR": "/set" if options else ""})
            assert "means /*" in done.stderr
    code = (
        "from pilot import Client\n"
        "jobs = Client().submit_many([['sh', 'job.sh'], ['true']])\n"
        "print([job.wait() and 'means /*' in job.logs(stderr=True) for job in jobs])"
    )
    assert shared.run_program("python", "-c", code).stdout == "[True, False]\n"


@pytest.mark.parametrize(
    ("code", "is_used"),
    [
        ("unzip in.zip -d $SCRATCHDIR", True),
        ("echo -n $SCRATCHDIR", True),
        ("echo ${SCRATCHDIR%/}/*", True),
        ("echo ${SCRATCHDIR:-}/*", True),
        ("echo ${SCRATCHDIR:+/x} ${SCRATCHDIR-/x} $SCRATCHDIRS", False),
        (": ${SCRATCHDIR:?}; echo $SCRATCHDIR", False),
        ('test -n "$SCRATCHDIR" || exit; echo $SCRATCHDIR', False),
        ("[[ $A && ! -d ${SCRATCHDIR} ]] && exit; echo $SCRATCHDIR", False),
    ],
)
def test_what_counts_as_relying_on_a_scratch_variable(code, is_used):
    assert bool(scratch_used(code)) == is_used


def test_a_submitter_s_own_scratch_folder_stays_also_from_within_a_task(shared):
    done = shared("run", "pq", "run", "printenv", "SCRATCHDIR", env={"SCRATCHDIR": "/mine"})
    assert done.stdout == "/mine\n"


def test_input_from_the_submitter_s_descriptors_is_stored(shared):
    line = "pq run --stdin /dev/stdin cat <<<one; pq run --stdin <(echo two) cat"
    assert shared.run_program("bash", "-c", line).stdout == "one\ntwo\n"


def test_an_entry_may_be_an_absolute_path(shared):
    (shared.cwd / "far").mkdir()
    (shared.cwd / "far" / "in").write_text("read\n")
    options = ("--each-line", "-", "--cwd", "{entry}", "--stdin", "{entry}/in")
    done = shared("run", *options, "sh", "-c", "cat; pwd", input=f"{shared.cwd}/far\n")
    assert done.stdout == f"read\n{shared.cwd}/far\n"


def test_a_queue_without_a_batch_system_warns_at_submit(pq):
    pq.start("queues: {here: {backend: local, cpus: 1}}")
    assert "$SLURM_TMPDIR" in pq("submit", "sh", "-c", "echo $SLURM_TMPDIR").stderr


def test_a_clean_environment_keeps_module(shared):
    code = (
        "module() { echo loaded $2; }; export -f module; pq run --clean-env bash -c 'module load x'"
    )
    assert shared.run_program("bash", "-c", code).stdout == "loaded x\n"


@pytest.mark.parametrize(("queue", "options"), [(", grace: 1h", ()), ("", ("--grace", "1h"))])
def test_a_task_has_its_grace_to_save(pq, queue, options):
    pq.start(f"queues: {{here: {{backend: local, cpus: 1{queue}}}}}")
    script = "trap 'sleep 11; touch saved; exit' TERM; touch up; sleep 999 & wait"
    job = pq.submit(*options, "sh", "-c", script)
    until((pq.cwd / "up").exists)
    pq("cancel", job)
    until((pq.cwd / "saved").exists)


def test_no_grace_means_no_time_to_save(shared):
    script = "trap 'sleep 5; touch saved' TERM; touch up; sleep 999 & wait"
    job = shared.submit("--grace", "0s", "--cpus", 8, "sh", "-c", script)
    until((shared.cwd / "up").exists)
    shared("cancel", job)
    assert "saved" not in shared("run", "ls").stdout


def test_too_many_cpus_for_a_node_get_a_hint(pq):
    pq.start("queues: {here: {backend: local, cpus: 8, nodes: [1, 2]}}")
    assert "`--nodes 2 --cpus 8`" in pq("submit", "--cpus", 16, "true", code=2).stderr
