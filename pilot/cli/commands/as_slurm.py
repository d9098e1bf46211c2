"""`pq as-slurm`. The stand-ins themselves are in `pilot.cli.as_slurm`."""

import hashlib
import os
import shlex
import signal
import sys

import click

from autoalloc import stand_ins
from pilot.cli.base import command
from pilot.cli.render.terminal import complain
from pilot.model.errors import Refused
from pilot.model.own_variables import AS_SLURM
from pilot.protocol.folder import Folder
from pilot.worker.wrappers import start

# A tool may change any variable, so this holds all that pq's Python needs.
_PROGRAM = """\
#!/bin/bash -p
own=${{LD_LIBRARY_PATH+LD_LIBRARY_PATH=$LD_LIBRARY_PATH}}
export LD_LIBRARY_PATH={libraries} {switch}=1
[[ ${{PQ_DIR-}} ]] || export PQ_DIR={folder}
exec {python} -I -S -c {code} {name} "$own" "$@"
"""
_CODE = (
    "import sys; sys.path[:] = {path!a}; from pilot.worker.wrappers.start import main; "
    "sys.exit(main(sys.argv[1], sys.argv[2], sys.argv[3:]))"
)


@command(
    "pq as-slurm nextflow run main.nf -process.executor slurm",
    "pq as-slurm sbatch --array 1-100 job.sh",
    'eval "$(pq as-slurm --env)"',
    context_settings={"allow_interspersed_args": False},
)
@click.option("--env", "prints", is_flag=True, help="Print the line that sets up a shell instead.")
@click.argument("words", metavar="COMMAND [ARG]...", nargs=-1, type=click.Path(readable=False))
def as_slurm(words: tuple[str, ...], prints: bool) -> None:
    """Run a program that speaks Slurm, so that its jobs go to pq.

    It finds pq's own sbatch, squeue, sacct, scancel, scontrol, sinfo and srun first on its PATH.
    """
    if prints == bool(words):
        raise Refused("Give either a command or --env, as in `pq as-slurm squeue`.")
    folder = Folder()
    programs = _write_programs(folder)
    variables = {"PQ_DIR": folder.path, AS_SLURM: "1"}
    if prints:
        pairs = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        print(f'export {pairs} PATH={shlex.quote(programs)}:"$PATH"')
        return
    variables["PATH"] = f"{programs}:{os.environ.get('PATH', os.defpath)}"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, os.environ | variables)
    except (OSError, ValueError) as error:
        complain(f"Cannot run '{words[0]}': {getattr(error, 'strerror', error)}.")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _write_programs(folder: Folder) -> str:
    """Returns their folder. Each installation of pq has its own, since several may be in use."""
    if ":" in folder.path:
        raise Refused(f"A PATH cannot name a folder in {folder.path}. Use a PQ_DIR without ':'.")
    values = {
        "libraries": os.environ.get("LD_LIBRARY_PATH", ""),
        "folder": folder.path,
        "python": sys.executable,
        "code": _CODE.format(path=[os.path.abspath(each) for each in sys.path[1:] if each]),
    }
    quoted = {name: shlex.quote(value) for name, value in values.items()}
    digest = hashlib.sha256(ascii((_PROGRAM, values)).encode()).hexdigest()[:12]
    programs = f"{folder.path}/stand-ins/{digest}/{stand_ins.FOLDER}"
    folder.create()
    os.makedirs(programs, exist_ok=True)
    for name in start.STAND_INS:
        if not os.path.exists(path := f"{programs}/{name}"):
            draft = f"{path}.{os.urandom(4).hex()}"
            with open(draft, "wb") as file:
                file.write(os.fsencode(_PROGRAM.format(name=name, switch=AS_SLURM, **quoted)))
            os.chmod(draft, 0o700)
            os.replace(draft, path)
        if not os.access(path, os.X_OK):  # a shell would go on to the real one
            raise Refused(
                f"No program can run from {programs}. Set PQ_DIR to a folder that allows it."
            )
    return programs
