"""Scripts that are stored with their job. `tests/parity` compares them with the real sbatch."""

import os

import pytest

from tests.support import until


def held(pq):
    """Options that keep a job waiting until the returned function is called."""
    gate = pq.submit("sh", "-c", "until [ -e go ]; do sleep 0.1; done")
    return ("--after", gate), (pq.cwd / "go").touch


def test_each_submit_keeps_the_script_as_it_was(shared):
    after, release = held(shared)
    jobs, script = [], shared.cwd / "job.sh"
    for number in (1, 2, 3):
        script.write_text(f"#!/bin/sh\n#SBATCH -n 1\necho {number}\n")
        jobs.append(shared.submit(*after, "job.sh"))
    script.write_text("#!/bin/sh\n#PQ --cpus 1\necho in place\n")
    jobs.append(shared.submit(*after, "job.sh"))
    script.write_text("#!/bin/sh\necho edited\n")
    release()
    shared("wait", *jobs)
    assert [shared("logs", job).stdout for job in jobs] == ["1\n", "2\n", "3\n", "edited\n"]


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ('#!/bin/bash\necho $0 ${BASH_SOURCE[0]} "${BASH_SOURCE%/*}" $1', "sub/job sub/job sub a"),
        ("#!/usr/bin/env -S bash -e\nf() { echo $BASH_SOURCE $LINENO; }; f", "sub/job 3"),
        ("#!/bin/bash\n# isn't BASH_SOURCE[1]\necho $BASH_SOURCE 'x'", "sub/job x"),
        ("#!/bin/bash\ncat <<'END'\n$BASH_SOURCE\nEND\nbasename ${0%/*}", "$BASH_SOURCE\nsub"),
        (
            '#!/bin/bash\necho "it\'s" $0 "$(dirname "${BASH_SOURCE[0]}")" it\\\'s # BASH_SOURCE',
            "it's sub/job sub it's",
        ),
        (
            "#!/bin/bash\ncat <<E\nit's $BASH_SOURCE \\$BASH_SOURCE\nE\necho $0 'x'",
            "it's sub/job $BASH_SOURCE\nsub/job x",
        ),
        ("#!/bin/bash\ntrap 'echo $0 ${BASH_SOURCE[-1]}' EXIT", "sub/job sub/job"),
        ("#!/bin/bash\necho '$BASH_SOURCE' $LINENO", "$BASH_SOURCE 3"),
        ("#!/bin/bash\necho ${#BASH_SOURCE[@]} $(dirname ${BASH_SOURCE[-1]})", "1 {0}/sub"),
        ("#!/bin/sh -\necho $0 $1", "sub/job a"),
        (
            "#!/usr/bin/env python3\nimport sys, beside\nprint(__file__, sys.path[0], *sys.argv)",
            "{0}/sub/job {0}/sub sub/job a",
        ),
        ('#!/usr/bin/perl\nuse FindBin; print "$FindBin::Bin @ARGV\\n"', "{0}/sub a"),
    ],
)
def test_a_deleted_script_runs_under_its_own_name(shared, text, printed):
    (shared.cwd / "sub").mkdir()
    (shared.cwd / "sub" / "beside.py").touch()
    (shared.cwd / "sub" / "job").write_text(text.replace("\n", "\n#SBATCH -n 1\n", 1))
    after, release = held(shared)
    job = shared.submit(*after, "sub/job", "a")
    (shared.cwd / "sub" / "job").unlink()
    release()
    shared("wait", job)
    assert shared("logs", job).stdout == printed.format(shared.cwd) + "\n"
    assert not list((shared.cwd / "sub").glob(".pq-*"))


def test_a_retry_takes_the_new_body_and_keeps_the_job_s_id(shared):
    script = shared.cwd / "job.sh"
    script.write_text("#SBATCH -a 1-2\necho $SLURM_JOB_ID; exit 1\n")
    job = shared.submit("job.sh")
    shared("wait", job, code=1)
    script.write_text("#SBATCH -a 1-9\necho $SLURM_JOB_ID $SLURM_RESTART_COUNT\n")
    assert "changed directives do not count" in shared("retry", job).stderr
    shared("wait", job)
    first, again, count, second, *rest = map(int, shared("logs", job).stdout.split())
    assert (again, count, rest) == (first, 1, [second, 1])
    assert first != second and 2**26 <= first < 2**31


def test_a_retry_keeps_a_script_whose_file_is_gone(shared):
    (shared.cwd / "job.sh").write_text("#PBS -N x\necho ran; [ $PQ_ATTEMPT = 2 ]\n")
    job = shared.submit("job.sh")
    shared("wait", job, code=1)
    (shared.cwd / "job.sh").unlink()
    assert "keeps the script that it had" in shared("retry", job).stderr
    shared("wait", job)


def test_a_key_ignores_the_body_the_umask_and_the_limits(shared):
    line = "echo '#SBATCH -n 1\necho {}' >job.sh; {}; pq submit --key stored job.sh"
    lines = line.format(1, "umask 022"), line.format(2, "umask 077; ulimit -Sn 99")
    assert len({shared.run_program("bash", "-c", each).stdout for each in lines}) == 1
    piped = ("submit", "--key", "piped")
    first = shared(*piped, input="#PBS -N a\ntrue").stdout
    assert shared(*piped, input="#PBS -N a\ntrue", env={"LANG": "other"}).stdout == first
    shared(*piped, input="#PBS -N a\nfalse", code=2)


@pytest.mark.parametrize(
    "line",
    [
        "sbatch -d afterok:$SLURM_ARRAY_JOB_ID next.sh",
        "sbatch -d$SLURM_JOB_ID next.sh",
        "sbatch --dependency ${SLURM_ARRAY_JOB_ID}_9 next.sh",
        "sbatch -d singleton -J job.sh --wrap true",
        "sbatch --parsable -d singleton job.sh",
        "printf '#!/bin/sh\\n#SBATCH -d afterany:%s' $SLURM_JOB_ID | sbatch",
        "scontrol requeue $SLURM_ARRAY_JOB_ID",
        "squeue -j$SLURM_ARRAY_JOB_ID",
        "scancel -t PENDING $SLURM_ARRAY_JOB_ID",
    ],
)
def test_pq_s_ids_never_reach_slurm(shared, line):
    (shared.cwd / "job.sh").write_text(f"#SBATCH -a 1\n{line}\n")
    said = shared("run", "job.sh", code=1).stderr
    assert (
        said.startswith(f"pq: {line.rpartition('|')[2].split()[0]}: ")
        and "`pq " in said.splitlines()[0]
    )


@pytest.mark.parametrize(
    "line",
    [
        "qsub -W depend=afterok:$PBS_JOBID next.sh",
        "qsub -Wumask=22,depend=afterany:1.a:$PBS_ARRAY_ID next.sh",
        "printf '#PBS -W depend=afterok:%s' ${PBS_JOBID%%.*} | qsub",
        "qsig ${PBS_JOBID%%[*}[].login",
        "qrerun $PQ_JOB_ID[2]",
    ],
)
def test_pq_s_ids_never_reach_pbs(shared, line):
    (shared.cwd / "job.sh").write_text(f"#!/bin/sh\n#PBS -t 1\n{line}\n")
    said = shared("run", "job.sh", code=1).stderr
    assert said.startswith("pq: q") and "`pq " in said.splitlines()[0]


def test_a_pbs_array_s_task_signals_itself_and_deletes_another(shared):
    (shared.cwd / "job.sh").write_text(
        "#!/bin/sh\n#PBS -J 1-3%1\nset -e; trap 'echo $PBS_ARRAY_INDEX' USR1\n"
        "qsig -s 0 $PBS_JOBID; qsig -sUSR1 $PBS_JOBID\n"
        "[ $PBS_ARRAY_INDEX != 1 ] || qdel ${PBS_JOBID%%[*}[2].pq"
    )
    assert shared("run", "job.sh", code=1).stdout == "1\n3\n"


def test_a_job_that_a_task_submits_gets_its_script_and_the_user_s_variables(shared):
    (shared.cwd / "sbatch").write_text('#!/bin/sh\ncat; echo "$OMP_NUM_THREADS,$BASH_ENV"')
    (shared.cwd / "sbatch").chmod(0o755)
    (shared.cwd / "job.sh").write_text(
        "#!/bin/bash\n#SBATCH -c 2\necho '#SBATCH -d singleton' | sbatch\n"
        "OMP_NUM_THREADS=7 sbatch --wrap true\npq run printenv BASH_ENV"
    )
    env = {"PATH": f"{shared.cwd}:{shared.env['PATH']}", "BASH_ENV": "/own"}
    printed = shared("run", "job.sh", env=env).stdout
    assert printed == "#SBATCH -d singleton\n,/own\n7,/own\n/own\n"


def test_a_script_from_standard_input(shared):
    done = shared("run", "--cpus", 2, input="#SBATCH -J piped\necho $SLURM_CPUS_PER_TASK\n")
    assert (done.stdout, done.stderr) == ("2\n", "")
    assert shared.json("jobs", "last")[0]["name"] == "piped"
    assert shared("run", input="#!/usr/bin/env python3\nprint(6 * 7)").stdout == "42\n"
    assert "no command" in shared("submit", input=" \n", code=2).stderr


@pytest.mark.parametrize("named", ["/dev/stdin x <job.sh", "- x <job.sh", "<(cat job.sh) x"])
def test_a_script_from_a_named_descriptor(shared, named):
    (shared.cwd / "job.sh").write_text("echo got $1\n")
    done = shared.run_program("bash", "-c", f"pq run {named}")
    assert (done.stdout, done.stderr) == ("got x\n", "")


@pytest.mark.parametrize("options", [["-e"], ["-eo", "pipefail"]])
def test_an_interpreter_in_front_leaves_the_header_unread(shared, options):
    (shared.cwd / "job.sh").write_text("#SBATCH -c 2\necho $PQ_CPUS\n")
    done = shared("run", "bash", *options, "job.sh")
    assert done.stdout == "1\n"
    assert "directives in job.sh are not read" in done.stderr


@pytest.mark.parametrize(
    ("header", "cancel", "requeue"),
    [
        ("#SBATCH -n 1", "scancel $SLURM_JOB_ID", "scontrol requeue $SLURM_JOB_ID"),
        ("#PBS -N job", "qdel $PBS_JOBID", "qrerun $PBS_JOBID"),
    ],
)
def test_a_script_requeues_and_cancels_itself_without_a_batch_system(
    shared, header, cancel, requeue
):
    body = f"if [ $PQ_ATTEMPT = 1 ]; then {requeue}; else {cancel}; fi; sleep 60"
    (shared.cwd / "job.sh").write_text(f"{header}\n{body}\n")
    shared("run", "--max-restarts", 1, "job.sh", code=1)
    task = shared.task("last")
    assert (task["state"], task["reason"], task["attempt"]) == ("canceled", "user", 2)
    assert "canceled itself" in shared("why", "last").stdout


def test_singletons_follow_each_other(shared):
    (shared.cwd / "job.sh").write_text("#SBATCH -d singleton\nuntil [ -e go ]; do sleep 0.1; done")
    first, other, second = (shared.submit("--name", name, "job.sh") for name in "aba")
    until(lambda: shared.task(other)["state"] == "running")
    assert shared.json("jobs", second)[0]["waits_for"] == [first]


def test_a_script_in_each_task_s_folder_cannot_have_directives(shared):
    os.makedirs(shared.cwd / "run" / "1")
    (shared.cwd / "run" / "1" / "job.sh").write_text("#SBATCH -c 2\n")
    done = shared("submit", "--array", 1, "--cwd", "run/{task}", "./job.sh", code=2)
    assert "directives of its own" in done.stderr
