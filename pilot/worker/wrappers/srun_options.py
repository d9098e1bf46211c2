"""Reads srun's command line and variables, up to Slurm 26.05."""

import re
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pilot.model.script import export_items
from pilot.worker.wrappers.calling import Failure

# pq carries these out itself, within the task's share, so the real srun never sees them.
OWN = {
    *("cpu-bind", "cpus-per-gpu", "cpus-per-task", "distribution", "exact", "exclude", "exclusive"),
    *("gpu-bind", "gpus", "gpus-per-node", "gpus-per-task", "gres", "hint", "jobid", "mem-per-cpu"),
    *("mem-per-gpu", "nodefile", "nodelist", "nodes", "ntasks", "ntasks-per-core"),
    *("ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket", "overcommit", "overlap"),
    *("relative", "task-prolog", "threads-per-core", "tres-bind", "tres-per-task", "whole"),
    *("error", "input", "output"),
}
REFUSED = {
    "accel-bind": "use --gpu-bind",
    "extra-node-info": "use --cpus-per-task and --cpu-bind",
    "gpus-per-socket": "use --gpus-per-node",
    "het-group": "pq runs no heterogeneous job",
    "no-allocate": "it would leave the task",
}
_FLAGS = {
    *(
        "async",
        "consolidate-segments",
        "contiguous",
        "disable-status",
        "exact",
        "external-launcher",
    ),
    *("help", "hold", "label", "multi-prog", "no-allocate", "overcommit", "overlap"),
    *("oversubscribe", "parsable", "preserve-env", "quiet", "quit-on-interrupt", "reboot"),
    *("spread-job", "spread-segments", "stepmgr", "test-only", "unbuffered", "usage"),
    *("use-min-nodes", "verbose", "version", "wait-for-children", "whole"),
}
_OPTIONAL_VALUE = {
    *("bcast", "compress", "exclusive", "immediate", "kill-on-bad-exit", "nice", "no-kill"),
    *("oom-kill-step", "propagate", "pty", "resv-ports", "send-libs", "x11"),
}
_PASSED_WITH_VALUE = {
    *(
        "account",
        "acctg-freq",
        "bb",
        "bbf",
        "bcast-exclude",
        "begin",
        "chdir",
        "cluster-constraint",
    ),
    *("clusters", "comment", "constraint", "container", "container-id", "container-type"),
    *(
        "core-spec",
        "cores-per-socket",
        "cpu-freq",
        "deadline",
        "delay-boot",
        "dependency",
        "epilog",
    ),
    *("export", "extra", "gid", "gpu-freq", "gres-flags", "ignore-signals", "job-name", "licenses"),
    *("mail-type", "mail-user", "mcs-label", "mem", "mem-bind", "mem-update", "mincpus", "mpi"),
    *("msg-timeout", "network", "open-mode", "partition", "power", "prefer", "priority", "profile"),
    *("prolog", "qos", "reservation", "resources", "segment", "signal", "slurmd-debug"),
    *("sockets-per-node", "switches", "task-epilog", "thread-spec", "threads", "time", "time-min"),
    *("tmp", "treewidth", "uid", "wait", "wckey"),
}
LONG = {*OWN, *REFUSED, *_FLAGS, *_OPTIONAL_VALUE, *_PASSED_WITH_VALUE}
_SHORT = {
    **{"A": "account", "B": "extra-node-info", "b": "begin", "C": "constraint", "D": "chdir"},
    **{"c": "cpus-per-task", "d": "dependency", "E": "preserve-env", "e": "error", "G": "gpus"},
    **{"F": "nodefile", "H": "hold", "h": "help", "I": "immediate", "i": "input", "J": "job-name"},
    **{"K": "kill-on-bad-exit", "k": "no-kill", "L": "licenses", "l": "label", "M": "clusters"},
    **{"m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output"},
    **{"p": "partition", "Q": "quiet", "q": "qos", "r": "relative", "S": "core-spec", "t": "time"},
    **{"s": "oversubscribe", "T": "threads", "u": "unbuffered", "V": "version", "v": "verbose"},
    **{"W": "wait", "w": "nodelist", "X": "disable-status", "x": "exclude", "Z": "no-allocate"},
}
_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "cpu_bind": "cpu-bind", "mem_bind": "mem-bind"}

# The variables that give defaults for `OWN`. Of two for one option, the later counts.
VARIABLES = {
    "SLURM_PQ_GRES": "gres",  # the script's own, for which sbatch sets no variable
    **{"SLURM_NPROCS": "ntasks", "SLURM_NNODES": "nodes", "SLURM_JOB_NUM_NODES": "nodes"},
    **{
        f"SLURM_{name.upper().replace('-', '_')}": name
        for name in (
            *("cpu-bind", "cpus-per-gpu", "cpus-per-task", "distribution", "exact", "exclusive"),
            *("gpu-bind", "gpus", "gpus-per-node", "gpus-per-task", "gres", "hint", "ntasks"),
            *("ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket"),
            *("overcommit", "overlap", "task-prolog", "threads-per-core", "tres-bind"),
            "tres-per-task",
        )
    },
    **{
        "SLURM_STEP_GRES": "gres",
        "SRUN_CPUS_PER_TASK": "cpus-per-task",
        "SLURM_HOSTFILE": "nodefile",
    },
    **{"SLURM_STDERRMODE": "error", "SLURM_STDINMODE": "input", "SLURM_STDOUTMODE": "output"},
    **{"SRUN_ERROR": "error", "SRUN_INPUT": "input", "SRUN_OUTPUT": "output"},
}
# Those for the other options, which the real srun reads itself.
OTHER_VARIABLES = {
    **{
        f"SLURM_{name.upper().replace('-', '_')}": name
        for name in (
            *("account", "bcast", "bcast-exclude", "clusters", "compress", "constraint"),
            *("core-spec", "dependency", "epilog", "gpu-freq", "immediate", "job-name"),
            *("mem-bind", "mem-per-cpu", "mem-per-gpu", "network", "open-mode", "partition"),
            *("prolog", "qos", "reservation", "resv-ports", "send-libs", "signal", "spread-job"),
            *("task-epilog", "thread-spec", "wait"),
        )
    },
    **{"SLURM_BURST_BUFFER": "bb", "SLURM_CPU_FREQ_REQ": "cpu-freq", "SLURM_LABELIO": "label"},
    **{"SLURM_KILL_BAD_EXIT": "kill-on-bad-exit", "SLURM_MEM_PER_NODE": "mem"},
    **{"SLURM_TIMELIMIT": "time", "SLURM_UNBUFFEREDIO": "unbuffered", "SLURM_MPI_TYPE": "mpi"},
    **{"SLURM_REMOTE_CWD": "chdir", "SLURM_WORKING_DIR": "chdir", "SRUN_CONTAINER": "container"},
    **{"SLURM_EXPORT_ENV": "export", "SRUN_EXPORT_ENV": "export"},
}


class Options(NamedTuple):
    typed: dict[str, str]  # by long name
    inherited: dict[str, str]  # from variables
    passed: list[str]  # the words that the real srun gets as they are
    command: list[str]

    def get(self, name: str) -> str | None:
        return self.typed.get(name, self.inherited.get(name))

    def number(self, name: str, only_typed: bool = False) -> int | None:
        """An option's count, after any type of GPU."""
        text = self.typed.get(name) if only_typed else self.get(name)
        if text is None:
            return None
        if not re.fullmatch(r"\d{1,9}", count := text.rpartition(":")[2]):
            raise Failure(f"--{name} needs a number, not '{text}'.")
        return int(count)


class Exports(NamedTuple):
    """Which variables a step's ranks get."""

    assigned: set[str]  # those to which srun's command line gives a value
    values: dict[str, str]  # also from a variable such as SLURM_EXPORT_ENV
    listed: set[str] | None  # those that are passed on; None for all

    def passes(self, name: str) -> bool:
        return self.listed is None or name in self.listed


def read_exports(options: Options, environment: Mapping[str, str]) -> Exports:
    typed = options.typed.get("export")
    items = export_items(typed or from_variables(environment).get("export") or "ALL")
    names = {item.partition("=")[0] for item in items}
    values = dict(item.split("=", 1) for item in items if "=" in item)
    listed = None if "ALL" in map(str.upper, items) else names
    return Exports(set(values) if typed else set(), values, listed)


def from_variables(
    environment: Mapping[str, str], variables: Mapping[str, str] = OTHER_VARIABLES
) -> dict[str, str]:
    """The options that these variables stand for, as if they had been typed."""
    found = {name: environment[v] for v, name in variables.items() if environment.get(v)}
    flags = found.keys() & _FLAGS
    is_on = {name: found.pop(name).lower() not in ("0", "no") for name in flags}
    return found | {name: "" for name in flags if is_on[name]}


def read_options(arguments: Sequence[str], environment: Mapping[str, str]) -> Options:
    words, typed, passed = list(arguments), dict[str, str](), list[str]()
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.pop(0)
        if word == "--":
            break
        name, value = _long(word, words) if word.startswith("--") else _short(word, words)
        if name in REFUSED:
            raise Failure(f"--{name} does not work within a task: {REFUSED[name]}.")
        typed[name] = value or ""
        if name not in OWN:
            passed.append(f"--{name}" if value is None else f"--{name}={value}")
    if ":" in words:
        raise Failure("a lone colon makes a heterogeneous step, which pq cannot keep in its task.")
    inherited = {name: environment[v] for v, name in VARIABLES.items() if environment.get(v)}
    if "nodefile" in inherited and not typed.keys() & {"nodelist", "nodefile"}:
        typed["distribution"] = "arbitrary"  # SLURM_HOSTFILE has a line for each rank
    return Options(_spelled_out(typed), _spelled_out(inherited), passed, words)


def _long(word: str, rest: list[str]) -> tuple[str, str | None]:
    start, equals, value = word[2:].partition("=")
    start = _OLD_NAMES.get(start, start)
    completions = [start] if start in LONG else [name for name in LONG if name.startswith(start)]
    name = completions[0] if len(completions) == 1 else start
    if equals:
        return name, value
    if name in LONG:
        return name, _next_value(name, rest)
    # A plugin's option takes the next word, unless that is the command.
    takes_next = bool(rest) and not rest[0].startswith("-") and not shutil.which(rest[0])
    return name, rest.pop(0) if takes_next else None


def _short(word: str, rest: list[str]) -> tuple[str, str | None]:
    name, value = _SHORT.get(word[1]), word[2:]
    if name is None:
        raise Failure(f"{word[:2]} is not an option.", 255)
    if value and name in _FLAGS:  # as in -lu
        rest.insert(0, f"-{value}")
        return name, None
    return name, value or _next_value(name, rest)


def _next_value(name: str, rest: list[str]) -> str | None:
    if name in _FLAGS or name in _OPTIONAL_VALUE:
        return None
    if not rest:
        raise Failure(f"--{name} needs a value.", 255)
    return rest.pop(0)


def _spelled_out(options: dict[str, str]) -> dict[str, str]:
    """Turns the lists of --tres-per-task, --tres-bind and --gres into the options for each item."""
    found: dict[str, str] = {}
    for name in ("tres-per-task", "gres"):
        others = []
        for item in filter(None, options.pop(name, "").split(",")):
            kind, *rest = re.split("[:=]", re.sub("^gres[:/]", "", item))
            count = rest[-1] if rest and rest[-1].isdecimal() else "1"
            if kind in ("gpu", "cpu"):
                found[f"{kind}s-per-{'node' if name == 'gres' else 'task'}"] = count
            elif kind.lower() == "none":
                found["gpus-per-node"] = "0"
            else:
                others.append(item)
        if others:
            found[name] = ",".join(others)
    for item in options.pop("tres-bind", "").split("+"):
        if item.startswith("gres/gpu:"):
            found["gpu-bind"] = item.removeprefix("gres/gpu:")
    return found | options
