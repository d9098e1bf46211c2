import re
import shutil
import subprocess
import textwrap

from tests.support import REPOSITORY


def start(pq, *command, **options):
    """Starts a program in pq's working folder; it is ended with the test."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    child = subprocess.Popen(pq.command(*command), cwd=pq.cwd, env=pq.env, **pipes | options)
    pq._children.append(child)
    return child


def finish(child, code=0):
    """Its stdout and stderr."""
    try:
        output = child.communicate(timeout=200)
    except subprocess.TimeoutExpired as error:
        said = b"".join(filter(None, (error.stdout, error.stderr))).decode(errors="replace")
        raise AssertionError(f"{child.args} hangs, after:\n{said}") from None
    assert code is None or child.returncode == code, "\n".join(output)
    return output


def run(pq, *command, code=0):
    return finish(start(pq, *command), code)


def write(pq, name, text):
    (pq.cwd / name).write_text(textwrap.dedent(text))
    return name


def copy_example(pq, engine):
    shutil.copytree(REPOSITORY / "examples" / engine, pq.cwd, dirs_exist_ok=True)


def placements(pq):
    """The queue, the Slurm partition and the node count of each task."""
    partitions = dict(pq.lab.squeue("%i %P", "all"))
    tasks = [task for job in pq.json("jobs") for task in pq.json("tasks", job["id"])]
    assert {task["state"] for task in tasks} == {"finished"}
    return sorted((t["alloc"], partitions[t["batch_id"]], len(t["nodes"])) for t in tasks)


def check_example(pq, text, models):
    """The AiiDA, Parsl and Snakemake examples have the same steps."""
    steps = r"prepare on cn\d with 2 CPUs\n" + r"train on gn\d with GPU \d\n" * models
    assert re.match(steps, text), text
    ranks = sorted(re.findall(r"simulate on (cn\d)\n", text))
    assert len(ranks) == 4 and ranks[0] == ranks[1] != ranks[2] == ranks[3], text
    assert placements(pq) == [("cpu", "cpu", 1), *[("gpu", "gpu", 1)] * models, ("mpi", "cpu", 2)]


def script(pq, *parts):
    """Runs a Python program, whose own assertions are the test."""
    text = "\n".join(map(textwrap.dedent, (*parts, "print('the end')")))
    output, errors = run(pq, "python", write(pq, "program.py", text))
    assert output.endswith("the end\n"), errors  # or it has exited with 0 half-way
    return output, errors


# For a program: each way in which a function can end without a result, and what its error says.
BAD_ENDS = """
import asyncio, os, pilot, signal, sys, threading, time
from concurrent.futures import CancelledError

def throw(error):
    raise error

def cancel_itself():
    pilot.Client().job(os.environ["PQ_JOB_ID"]).cancel(int(os.environ["PQ_TASK_ID"]))
    time.sleep(999)

BAD_ENDS = [
    (lambda: sys.exit(0), "SystemExit(0)"),
    (lambda: throw(KeyboardInterrupt), "KeyboardInterrupt"),
    (lambda: throw(GeneratorExit), "GeneratorExit"),
    (lambda: throw(asyncio.CancelledError), "CancelledError"),
    (lambda: os._exit(0), "`pq why"),
    (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    (lambda: throw(ValueError(threading.Lock())), "_thread.lock"),
    (cancel_itself, "cancel"),
]
"""
