"""What the stand-ins do beyond what `tests/parity` compares with Slurm."""

import re
import subprocess

import psutil

from tests.as_slurm.laptop import batch, sbatch, shell, without_slurm
from tests.cli.console import Console
from tests.support import until

# The options are those that Nextflow's Slurm executor writes.
NEXTFLOW_TASK = """\
#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o {folder}/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 00:10:00
#SBATCH --mem 1024M
#SBATCH -p long
#SBATCH -A project
{more}
echo out; echo error >&2
until [ -e {folder}/go ]; do sleep 0.1; done
echo "$SLURM_ARRAY_TASK_ID" >>{folder}/.exitcode
"""


def test_the_calls_of_nextflow(laptop):
    def submit(name, more="", command="sbatch .command.run"):
        (folder := laptop.cwd / name).mkdir()
        (folder / ".command.run").write_text(NEXTFLOW_TASK.format(folder=folder, more=more))
        merged = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        output = shell(laptop, command, cwd=folder, **merged).stdout
        return re.fullmatch(r"Submitted batch job (\d+)\n", output)[1]

    def states(filters="-p long -u $(whoami)"):
        listing = shell(laptop, f"squeue --noheader -o '%i %t' -t all {filters}").stdout
        return dict(map(str.split, listing.splitlines()))

    one = submit("one")
    array = submit("array", "#SBATCH --array 0-1")
    piped = submit("piped", command="sbatch <.command.run")
    tasks = (one, f"{array}_0", f"{array}_1", piped)
    until(lambda: [states().get(each) for each in tasks] == ["R"] * 4)
    for name in ("one", "array"):
        (laptop.cwd / name / "go").touch()
    shell(laptop, f"scancel {piped} {piped}")
    until(lambda: [states().get(each) for each in tasks] == ["CD", "CD", "CD", "CA"])
    assert states("--only-job-state").items() >= states().items()
    assert (laptop.cwd / "one/.command.log").read_text() == "out\nerror\n"
    assert sorted((laptop.cwd / "array/.exitcode").read_text().split()) == ["0", "1"]


def test_pq_s_own_commands_take_the_id(laptop):
    code = "echo $SLURM_JOB_ID; test $SLURM_ARRAY_TASK_ID != 5"
    job = sbatch(laptop, "-H", "-a", "3-7:2", "-o", "log-%j", "--wrap", code)
    own = laptop.json("jobs", job)[0]["id"]
    child = laptop.submit("--after-any", job, "true")
    assert laptop.json("jobs", child)[0]["waits_for"] == [own]
    laptop("release", job)
    laptop("wait", job, code=1)
    assert [task["state"] for task in laptop.json("tasks", job)][1] == "failed"
    assert laptop("logs", f"{job}_7").stdout == laptop("logs", f"{job}.7").stdout == f"{job}\n"
    first = laptop("logs", f"{job}_3").stdout.strip()
    assert (laptop.cwd / f"log-{first}").exists()
    assert f"{own}.3" in laptop("show", first, code=2).stderr
    assert "no range" in laptop("cancel", f"{first}-{job}", code=2).stderr
    program = f"""if True:
        import pilot
        with pilot.Client() as pq:
            print(pq.job({job}).id, *(each.id for each in pq.jobs([{job}])))
            print(pq.submit(["true"], after_any=[{job}]).wait())
    """
    assert laptop.run_program("python", "-c", program).stdout.split() == [
        *[str(own)] * 2,
        "finished",
    ]
    laptop("retry", job)
    laptop("wait", job, code=1)
    laptop("forget", job)
    assert "forgotten" in laptop("jobs", job, code=2).stderr
    assert shell(laptop, f"sacct -n -j {job}").stdout == ""


def test_what_is_not_supported_is_named(laptop):
    job = sbatch(laptop, "-H", "-a", "1-2", "--wrap", "true")
    lines = {
        "squeue --json": "--json",
        "squeue -s": "-s",
        "squeue -o %H": "%H",
        "squeue -O BurstBuffer": "BurstBuffer",
        "sacct -o ConsumedEnergy": "ConsumedEnergy",
        "sacct -D": "-D",
        f"sacct -j {job}.0": f"{job}.0",
        "sinfo -R": "-R",
        "scancel -i 1": "-i",
        "scancel --name ''": "--name",
        "scontrol show node": "show node",
        f"scontrol update jobid={job}": "update",
        f"scontrol hold {job}_1": "as a whole",
        f"sbatch -d afternotok:{job} --wrap true": "afternotok",
        "sbatch --container x --wrap true": "--container",
        "sbatch -d afterok:1 --wrap true": "no job 1",
        "sbatch -o 'a{task}' --wrap true": "{task}",
        "sbatch '--export=A={entry}' --wrap true": "{entry}",
        "scontrol show hostnames 'a[1-'": "Invalid hostlist",
        "scontrol show hostnames 'a[3-1]'": "Invalid hostlist",
        "srun --jobid 1 true": "--jobid",
    }
    code = "".join(f"{line} 2>&1 && echo accepted; echo @\n" for line in lines)
    answers = shell(laptop, code).stdout.split("@\n")
    for answer, word in zip(answers, lines.values(), strict=False):
        assert word in answer and "accepted" not in answer
    assert shell(laptop, "squeue -h -o %i").stdout == f"{job}_[1-2]\n"


def test_jobs_and_plain_tasks_submit_further_jobs(laptop):
    driver = "sbatch -W -o inner --wrap 'srun echo nested'; squeue -h -o %j"
    (laptop.cwd / "driver.sh").write_text(
        f'#!/bin/bash\n#SBATCH -J driver\npq as-slurm bash -c "{driver}"'
    )
    assert laptop("run", "driver.sh").stdout.splitlines()[1:] == ["driver"]
    assert (laptop.cwd / "inner").read_text() == "nested\n"
    output = batch(
        laptop, "PATH=/usr/bin:/bin; sbatch -W -o second --wrap 'echo again'; cat second"
    )
    assert output.endswith("\nagain\n")
    assert "variables are gone" in batch(laptop, "env -i PATH=$PATH squeue", exit_code=1)
    assert shell(laptop, "env -i PATH=$PATH squeue -h").stdout == ""


def test_the_last_task_of_an_array_requeues_only_itself(laptop):
    code = """echo $SLURM_ARRAY_TASK_ID.${SLURM_RESTART_COUNT:-0}
        [ $SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT != 2. ] || scontrol requeue $SLURM_JOB_ID"""
    assert batch(laptop, code, "-a", "1-2%1").split() == ["1.0", "2.0", "2.1"]


def test_a_job_outside_slurm_has_the_variables_of_an_allocation(laptop):
    names = "JOB_USER JOB_UID JOB_GID JOB_ACCOUNT JOB_QOS CLUSTER_NAME SUBMIT_HOST"
    output = batch(laptop, f"for n in {names}; do printenv SLURM_$n; done", "-A", "a", "-q", "q")
    own = laptop.run_program("sh", "-c", "id -un; id -u; id -g; echo a q pq; uname -n").stdout
    assert output.split() == own.split()


def test_srun_outside_a_job(laptop):
    done = shell(laptop, "echo input | srun -n2 -l cat | sort; srun sh -c 'exit 7'", code=7)
    assert done.stdout == "0: input\n1: input\n"
    console = Console(laptop, "as-slurm", "srun", "-c2", "--pty", "bash", "--norc")
    job, cpus = console.ask("echo $SLURM_JOB_ID $SLURM_CPUS_PER_TASK").split()
    assert cpus == "2" and shell(laptop, f"squeue -h -j {job} -o %j").stdout == "bash\n"
    console.type("exit 3\r")
    console.finish(3)


def test_without_a_server_no_list_is_printed_and_a_new_one_has_no_stand_ins(pq, tmp_path):
    without_slurm(pq, tmp_path / "bin")
    for command in ("squeue", "squeue -h -j 1", "sacct", "scontrol show job", "scancel --me"):
        done = shell(pq, command, code=1)
        assert done.stdout == "" and "server" in done.stderr
    line = pq("as-slurm", "--env").stdout
    code = "sbatch -QW --wrap true; pq run sh -c 'command -v sbatch || echo $PATH'"
    path = pq.run_program("sh", "-ec", f"{line}{code}").stdout.strip()
    server = psutil.Process(pq.json("server", "status")["pid"])
    (worker, _) = (psutil.Process(each["pid"]) for each in pq.json("worker", "list"))
    assert path == worker.environ()["PATH"] == server.environ()["PATH"] == pq.env["PATH"]
    pq.kill_server()
    assert shell(pq, "squeue", code=1).stdout == ""
    pq("server", "start")
    assert shell(pq, "sacct -XPn -o state").stdout == "COMPLETED\n"
    assert "Cannot run" in pq("as-slurm", "no-such-program", code=127).stderr
