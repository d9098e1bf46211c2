"""Existing scripts, run unchanged. `test_directives.py` has the meaning of each line."""

import subprocess

import pytest

from tests.support import REPOSITORY


def write(pq, text, encoding="utf-8"):
    (pq.cwd / "job.sh").write_bytes(text.encode(encoding))


def test_an_sbatch_array(shared):
    write(
        shared,
        """#!/bin/bash
#SBATCH --job-name=sweep --array=2-6:2%2
#SBATCH -c 2 --mem-per-cpu=500 -t 5
#SBATCH --constraint=fast
#SBATCH --output=logs/%x_%A_%a.log
#SBATCH --mail-type=END
cd "$SLURM_SUBMIT_DIR"
echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_{ID,MIN,MAX,COUNT} $SLURM_CPUS_PER_TASK $PQ_CPUS "$1"
echo warning >&2
""",
    )
    done = shared("submit", "job.sh", "an argument")
    job = int(done.stdout)
    assert done.stderr.startswith("job.sh, line 6: ignored --mail-type=END")
    assert len(done.stderr.splitlines()) == 1
    shared("wait", job)
    logs = shared.cwd / "logs"
    assert sorted(path.name for path in logs.iterdir()) == [f"sweep_{job}_{n}.log" for n in "246"]
    assert (logs / f"sweep_{job}_4.log").read_text() == f"{job} 4 2 6 3 2 2 an argument\nwarning\n"


def test_a_pbs_array(shared):
    write(
        shared,
        """#!/bin/sh
#PBS -N sweep
#PBS -l select=1:ncpus=4:mpiprocs=2:ngpus=1:mem=1gb,walltime=5:00
#PBS -J 1-2
#PBS -v COLOUR=red,HOME
#PBS -j oe
#PBS -o out.^array_index^
cd "$PBS_O_WORKDIR" || exit
echo $PBS_ARRAY_INDEX $PBS_JOBNAME $COLOUR $PQ_CPUS $(wc -l <$PBS_NODEFILE) >&2
""",
    )
    shared("wait", shared.submit("job.sh"))
    assert (shared.cwd / "out.2").read_text() == "2 sweep red 4 2\n"


def test_pq_lines_and_the_command_line_win(shared):
    write(
        shared,
        "#!/bin/sh\n#SBATCH -c 1 -J slurm --gres=gpu:2\n#PQ --cpus 2 --gpus 0.5 --name own\n"
        "echo $PQ_CPUS $CUDA_VISIBLE_DEVICES\n",
    )
    cpus, gpus = shared("run", "--cpus", 3, "job.sh").stdout.split()
    assert (cpus, len(gpus.split(","))) == ("3", 1)
    assert shared.json("jobs", "last")[0]["name"] == "own"


def test_a_partition_finds_its_queue(pq):
    pq.start("queues: {a: {backend: local, cpus: 2}, b: {backend: local, cpus: 2, nodes: [1, 2]}}")
    write(pq, "#SBATCH -p b -n 4\necho $PQ_ALLOC $PQ_NUM_NODES $SLURM_NTASKS\n")
    assert pq("run", "job.sh").stdout == "b 2 4\n"


def test_a_byte_order_mark_and_windows_line_ends_in_directives(shared):
    write(
        shared, "#!/bin/sh\n#PQ --CPUS 2  \r\n\n#SBATCH -J café\r\necho $PQ_CPUS $0 $1", "utf-8-sig"
    )
    done = shared("run", "job.sh", "word")
    assert (done.stdout, done.stderr) == ("2 ./job.sh word\n", "")
    assert shared.json("jobs", "last")[0]["name"] == "café"


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        ("#!/bin/sh\r\n#SBATCH -p x\r\ntrue\r\n", "utf-8", "line 1: the shebang ends in a carr"),
        ("#PQ --cpus 1\rtrue\r", "utf-8", "line 1: its lines end in a carriage return"),
        ("#!/bin/sh\n#PQ --cpus 1\ntrue\n", "utf-16", "UTF-16"),
        ("#!/bin/sh\n\n#PQ --cpsu 1\ntrue\n", "utf-8", "line 3: '--cpsu' is not an option"),
    ],
)
def test_a_script_that_cannot_work_is_refused(pq, text, encoding, said):
    write(pq, text, encoding)
    assert said in pq("submit", "job.sh", code=2).stderr
    assert not pq.dir.exists()


def test_the_example_sweep(shared):
    example = REPOSITORY / "examples" / "shell" / "sweep.sh"
    output = subprocess.check_output(["sh", example], env=shared.env, cwd=shared.cwd, text=True)
    assert output == "best rate: 0.01\n"
