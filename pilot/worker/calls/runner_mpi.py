"""What a runner knows of MPI: which launcher fits mpi4py, and which world a function has found."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .runner_imports import after_import

CHOICE = "PQ_MPI_LAUNCHER"  # the user's own command, or `none`
# Where launchers put a rank's number. srun's goes last, as others may run under it.
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")

_WAY_OUT = f"Name the launcher in ${CHOICE}, as in env={{'{CHOICE}': 'srun --mpi=pmix'}}"
_LIBRARY = re.compile(r"(?m) (/.*/libmpi(?:ch|_cray|_gnu\w*|_intel|_abi)?\.so[.\d]*)$")
_STARTS_RANKS = re.compile(r"\b(mpirun|mpiexec|srun|orterun|prterun|aprun|jsrun|ibrun)\b")
_STARTING_EVENTS = frozenset(("subprocess.Popen", "os.system", "os.posix_spawn"))
# It runs in a process of its own, since loading the library may crash or change the environment.
_PROBE = """
import json, sys
sys.path[:] = sys.argv[1:]
from mpi4py import MPI
print("\\n" + json.dumps([MPI.Get_library_version(), open("/proc/self/maps").read()]))
"""


class Launcher(NamedTuple):
    command: tuple[str, ...] = ()  # none, if pq is to start the ranks by itself
    why_none: str = ""

    def explain(self, problem: str) -> str:
        if self.command:
            return f"{problem}, so {self.command[0]} does not fit its library. {_WAY_OUT}."
        return f"{problem}. No MPI launcher started the ranks, since {self.why_none}. {_WAY_OUT}."


class _Family(NamedTuple):
    library: str  # a pattern for what its library says of itself
    launcher: str  # likewise
    names: tuple[str, ...]
    options: tuple[str, ...] = ()


# Hydra fails where a node lacks the folder, so it is left to the ranks to enter that.
_OPEN_MPI = _Family("Open MPI", "Open MPI|OpenRTE", ("mpiexec.openmpi", "mpiexec", "mpirun"))
_FAMILIES = (
    _OPEN_MPI,
    _Family(r"Intel\(R\) MPI", r"Intel\(R\) MPI", ("mpiexec.hydra", "mpiexec"), ("-wdir", "/")),
    _Family("CRAY MPICH", "PALS|^mpiexec version", ("mpiexec",)),
    _Family(
        "MPICH|MVAPICH", "HYDRA", ("mpiexec.hydra", "mpiexec.mpich", "mpiexec"), ("-wdir", "/")
    ),
)


def find_launcher() -> Launcher:
    """The launcher of the library that mpi4py loads here. This process does not load it."""
    if choice := os.environ.get(CHOICE, "").strip():
        if choice == "none":
            return Launcher(why_none=f"${CHOICE} is none")
        return Launcher(tuple(choice.split()))
    if not importlib.util.find_spec("mpi4py"):
        return Launcher(why_none=f"{sys.executable} has no mpi4py")
    probe = _output([sys.executable, "-c", _PROBE, *sys.path], MPI4PY_RC_INITIALIZE="0")
    try:
        version, maps = json.loads(probe.rpartition("\n")[2])
    except (ValueError, TypeError):
        return Launcher(why_none=f"mpi4py cannot load an MPI library ({probe[-200:]})")
    family = next((each for each in _FAMILIES if re.search(each.library, version)), None)
    if family is _OPEN_MPI and not _open_mpi_accepts_this_user():
        settings = "OMPI_ALLOW_RUN_AS_ROOT and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"
        return Launcher(why_none=f"Open MPI refuses root unless {settings} are 1")
    if family:
        for program in _programs(family, _LIBRARY.findall(maps)):
            if re.search(family.launcher, _output([program, "--version"])):
                return Launcher((program, *family.options))
    if "SLURM_PQ_SHARES" in os.environ:  # some sites have no launcher but srun
        return Launcher(("srun",))
    name = " ".join(version.strip("\0 \n").partition("\n")[0].partition(",")[0].split())
    return Launcher(why_none=f"none was found for {name}")


def _open_mpi_accepts_this_user() -> bool:
    names = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM")
    return bool(os.geteuid()) or all(os.environ.get(name) == "1" for name in names)


def _programs(family: _Family, libraries: list[str]) -> Iterator[str]:
    """Those that are installed with the library come first, since their version is the same."""
    near = [str(parent / "bin") for path in libraries[:1] for parent in Path(path).parents[1:3]]
    for folder in dict.fromkeys([*near, *os.get_exec_path(), f"{sys.prefix}/bin"]):
        yield from filter(None, (shutil.which(name, path=folder) for name in family.names))


def _output(command: list[str], **variables: str) -> str:
    try:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True)
    except OSError as error:
        return str(error)
    text = done.stderr if done.returncode else done.stdout or done.stderr
    return text.decode(errors="replace").strip()


def _world() -> tuple[int, int] | None:
    """This process's rank and the size of its world, while mpi4py has one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size


class WorldCheck:
    """In a rank: finds out if MPI does not see the ranks that pq has started."""

    def __init__(
        self, launcher: Launcher, rank: int, size: int, fail: Callable[[str], Any]
    ) -> None:
        """It checks as mpi4py is imported, so that no rank gets to work as if it were alone."""
        self._launcher, self._expected, self._fail = launcher, (rank, size), fail
        after_import("mpi4py.MPI", self._imported)

    def _imported(self, mpi: Any) -> None:
        self.check()
        for name in "Init", "Init_thread":  # for a function that starts MPI by itself
            setattr(mpi, name, partial(self._start, getattr(mpi, name)))

    def _start(self, start: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        result = start(*arguments, **keywords)
        self.check()
        return result

    def check(self) -> None:
        (rank, size), world = self._expected, _world()
        if world and world != self._expected:
            seen = f"rank {world[0]} of {world[1]}"
            self._fail(self._launcher.explain(f"mpi4py takes rank {rank} of {size} for {seen}"))
        elif size > 1 and not self._launcher.command and _has_used_mpi():
            self._fail(self._launcher.explain(f"rank {rank} of {size} used MPI in a world of one"))


def _has_used_mpi() -> bool:
    """Through any library, such as PETSc."""
    for path in set(_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
        import ctypes

        flag = ctypes.c_int()
        try:
            ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
        except (OSError, AttributeError):
            continue
        if flag:
            return True
    return False


class LoneWorld:
    """In a call that has several ranks but runs once: notices if the function expected them."""

    def __init__(self) -> None:
        self._is_suspect = False
        after_import("mpi4py.MPI", self._imported)

    def warning(self) -> str:
        """For the call that has just ended."""
        is_suspect, self._is_suspect = self._is_suspect, False
        if not is_suspect or "mpi4py.futures" in sys.modules:  # which spawns its own ranks
            return ""
        if not sys.modules["mpi4py.MPI"].Is_initialized():
            return ""
        return (
            f"mpi4py saw a world of 1, since the function ran once and not in each of the call's "
            f"{os.environ.get('PQ_NUM_RANKS')} ranks. Give each_rank=True to run it in all of them"
        )

    def _imported(self, _: object) -> None:
        self._is_suspect = True
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _STARTING_EVENTS and _STARTS_RANKS.search(repr(arguments[:2])):
            self._is_suspect = False
