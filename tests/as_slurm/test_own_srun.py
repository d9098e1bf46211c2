"""srun in a job that runs outside Slurm."""

import json
import shutil

import pytest

from pilot.worker.own_srun.pmi import Aborted, Pmi
from tests.as_slurm.laptop import batch, sbatch, shell, until_output
from tests.cluster import mpi
from tests.support import has_ended, until

WIDE = ("-N", 2, "-n", 4, "--gpus-per-node", 2)
TRAPS = """\
import os, signal, time
def say(number, _):
    os.write(1, f"{os.environ['SLURM_PROCID']} got {signal.Signals(number).name}\\n".encode())
    if number == signal.SIGTERM:
        time.sleep(0.5)
        open(f"saved-{os.environ['SLURM_PROCID']}", "w").close()
        os._exit(0)
signal.signal(signal.SIGUSR2, say), signal.signal(signal.SIGTERM, say)
print(os.environ["SLURM_PROCID"], "is ready in attempt", os.environ["PQ_ATTEMPT"], flush=True)
time.sleep(300)
"""


def test_ranks_their_variables_and_their_streams(laptop):
    output = batch(
        laptop,
        """
        show='echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_NODEID.$SLURM_LOCALID $SLURM_STEP_ID'
        srun sh -c "$show" | sort
        srun -l -m cyclic sh -c "$show" | sort
        srun --gpus-per-task=1 sh -c 'echo $SLURM_NODEID $CUDA_VISIBLE_DEVICES' | sort -u | wc -l
        srun sh -c 'echo $PQ_WORKER_ID' | sort -u | wc -l
        test "$(srun printenv SLURM_JOB_ID | uniq)" = $SLURM_JOB_ID && echo same id
        seq 100000 | srun md5sum | uniq -c
        echo one | srun -i 3 -l cat
        srun -o 'logs/%j_%t' sh -c 'echo out; echo error >&2'; cat logs/${SLURM_JOB_ID}_3
        srun -n2 -o both -D logs pwd; uniq -c both | sed "s,$PWD,,"
        A=1 B=2 srun -n1 --export=A,C=3 sh -c 'echo $A,$B,$C'
        env -u SLURM_PQ_JOB -u SLURM_NTASKS -u SLURM_NPROCS srun -n1 echo without variables
        """,
        *WIDE,
    )
    assert [" ".join(line.split()) for line in output.splitlines()] == [
        *("0/4 0.0 0", "1/4 0.1 0", "2/4 1.0 0", "3/4 1.1 0"),
        *("0: 0/4 0.0 1", "1: 1/4 1.0 1", "2: 2/4 0.1 1", "3: 3/4 1.1 1"),
        *("4", "2", "same id", "4 dea9193b768319cbb4ff1a137ac03113 -", "3: one", "out", "error"),
        *("2 /logs", "1,,3", "without variables"),
    ]


def test_variables_that_stand_for_options(laptop):
    output = batch(
        laptop,
        """
        mkdir sub; SLURM_WORKING_DIR=sub srun -n1 pwd | sed "s,$PWD,,"
        SLURM_LABELIO=1 srun -n2 printf open | sort
        SLURM_LABELIO=0 SLURM_EXPORT_ENV=ALL,A=1 srun -n1 printenv A
        SLURM_EXPORT_ENV=ALL,A=1 SRUN_EXPORT_ENV=ALL,A=2 srun -n1 printenv A
        A=3 srun -n1 --export=ALL,A=4,'B="a,b"' printenv A B
        A=3 srun -n1 --export=A=4 printenv A
        srun -N1 -n2 --gpus-per-task=1 printenv SLURM_STEP_GPUS | sort
        SLURM_TASK_EPILOG=file srun true; SLURM_OPEN_MODE=wrong srun true
        """,
        *WIDE,
        exit_code=1,
    ).splitlines()
    assert output[:-2] == ["/sub", "0: open", "1: open", "1", "2", "3", '"a,b"', "4", "0", "1"]
    assert "--task-epilog" in output[-2] and "--open-mode" in output[-1]


def test_how_a_step_ends(laptop):
    output = batch(
        laptop,
        """
        t() { srun "$@" 2>error; echo $? $(tail -1 error); }
        t sh -c 'exit $SLURM_PROCID' | cut -c1
        t -n1 sh -c 'kill $$'
        t -n1 missing | cut -c1
        t -K sh -c 'test $SLURM_PROCID = 3 && exit 5; sleep 300'
        t -n1 sh -c 'sleep 300 & echo $! >left'
        t -n5 true; t --mpi=pmix true; t --multi-prog file
        for n in 1 2 3; do srun --exact -N1 -n2 sh -c 'mkdir $PQ_WORKER_ID-$SLURM_LOCALID &&
            sleep 0.3 && rmdir $PQ_WORKER_ID-$SLURM_LOCALID' & done; wait
        """,
        *WIDE,
    ).splitlines()
    assert output[0] == "3" and output[2] == "2" and output[4] == "0"
    assert output[1].startswith("143 ") and output[1].endswith("task 0: Terminated")
    assert output[3] == "5 srun: error: ending the step's other tasks"
    assert has_ended(int((laptop.cwd / "left").read_text()))
    for line, words in zip(output[5:], ("More processors", "=pmix", "--multi-prog"), strict=True):
        assert line.startswith("1 ") and words in line


def test_signals_and_a_requeue_reach_the_ranks_on_every_node(laptop):
    (laptop.cwd / "traps.py").write_text(TRAPS)
    job = sbatch(laptop, "-N", 2, "--wrap", "srun -u python traps.py")

    def until_both(text):
        for rank in range(2):
            until_output(laptop, job, f"{rank} {text}")

    until_both("is ready in attempt 1")
    shell(laptop, f"scancel --signal=USR2 {job}")
    until_both("got SIGUSR2")
    shell(laptop, f"scontrol requeue {job}")
    assert len(list(laptop.cwd.glob("saved-*"))) == 2, "they had no time to save their work"
    until_both("is ready in attempt 2")
    assert (laptop.cwd / f"slurm-{job}.out").read_text().count("got") == 4
    assert shell(laptop, f"squeue -h -j {job} -O State:,RestartCnt:").stdout == "RUNNING1\n"


@pytest.mark.skipif(not shutil.which("mpicc.mpich"), reason="needs MPICH and Open MPI")
def test_mpich_finds_its_world_and_open_mpi_does_not_run_without_one(laptop):
    driver = type("Built", (), {"cwd": laptop.cwd, "env": {}})
    mpi.build(driver)
    job = sbatch(laptop, "-N", 2, "-n", 4, "--wrap", "touch $PQ_JOB_ID.go; srun ./mpich")
    laptop("wait", job)
    (report,) = laptop.cwd.glob("*.ranks")
    ranks = sorted((r["rank"], r["size"], r["sum"]) for r in map(json.loads, report.open()))
    assert ranks == [(rank, 4, 6) for rank in range(4)]
    output = batch(laptop, "touch $PQ_JOB_ID.go; ! srun ./openmpi", "-n", 2)
    assert "MPI_Init" in output and "is done" not in output
    job = sbatch(laptop, "-n", 2, "--wrap", "srun sh -c 'test $SLURM_PROCID = 1 || ./mpich'")
    until(lambda: laptop.json("jobs", job)[0]["state"] == "failed")
    until_output(laptop, job, "the others wait for it in MPI")


def test_pmi_tells_ranks_who_shares_a_node_and_ends_a_step_that_would_hang():
    def mapping(*nodes):
        return Pmi(nodes).asked(0, "cmd=get key=PMI_process_mapping")[0][1].partition("value=")[2]

    assert mapping(0, 0, 1, 1, 2) == "(vector,(0,2,2),(2,1,1))"
    assert mapping(0, 1, 0, 1) == "(vector,(0,2,1),(0,2,1))"
    server = Pmi([0, 0])
    server.asked(0, "cmd=init pmi_version=1 pmi_subversion=1")
    with pytest.raises(Aborted, match="without MPI_Finalize"):
        server.exited(0)
    with pytest.raises(Aborted, match="PMI-1"):
        server.asked(1, "cmd=init pmi_version=2 pmi_subversion=0")
    with pytest.raises(Aborted, match="MPI_Abort") as raised:
        server.asked(1, "cmd=abort exitcode=7")
    assert raised.value.code == 7
