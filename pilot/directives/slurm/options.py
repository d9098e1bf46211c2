"""Every option of sbatch up to Slurm 26.05, by what pq does with it.

`docs/batch-scripts.md` lists the same for users, and a test compares both with sbatch's manual.
"""

from pilot.directives.needs import NO_EFFECT, NO_MAIL, SET_BY_QUEUE

COUNTS = (
    *("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", "mincpus"),
)
GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task")
SIZES = ("mem", "mem-per-cpu", "mem-per-gpu")
AMOUNTS = (
    "nodes",
    *COUNTS,
    *GPU_COUNTS,
    *SIZES,
    "gres",
    "tres-per-task",
    "exclusive",
    "overcommit",
)
SETTINGS = (
    *("array", "chdir", "constraint", "dependency", "error", "export", "get-user-env", "input"),
    *("job-name", "nice", "no-requeue", "open-mode", "output", "partition", "propagate"),
    *("requeue", "signal", "time", "time-min", "begin", "hold", "mail-type"),
)
# These become srun's defaults, through a variable each.
FOR_SRUN = {
    **{"cpu-freq": "SLURM_CPU_FREQ_REQ", "distribution": "SLURM_DISTRIBUTION"},
    **{"gpu-bind": "SLURM_GPU_BIND", "gpu-freq": "SLURM_GPU_FREQ", "hint": "SLURM_HINT"},
    **{"mem-bind": "SLURM_MEM_BIND", "ntasks-per-core": "SLURM_NTASKS_PER_CORE"},
    **{"ntasks-per-socket": "SLURM_NTASKS_PER_SOCKET", "tres-bind": "SLURM_TRES_BIND"},
    **{"threads-per-core": "SLURM_THREADS_PER_CORE", "oom-kill-step": "SLURM_OOM_KILL_STEP"},
}
# These choose or equip nodes, which only an allocation can do.
OF_THE_ALLOCATION = (
    *("batch", "bb", "bbf", "cluster-constraint", "clusters", "core-spec", "cores-per-socket"),
    *("exclude", "extra-node-info", "licenses", "network", "nodefile", "nodelist", "resources"),
    *("resv-ports", "sockets-per-node", "thread-spec", "tmp"),
)
IGNORED = {
    **dict.fromkeys(("account", "qos", "reservation", "wckey", "mcs-label"), SET_BY_QUEUE),
    "mail-user": NO_MAIL,
    "kill-on-invalid-dep": "pq always cancels a job whose dependency can never be met",
    **dict.fromkeys(
        (
            *("acctg-freq", "comment", "consolidate-segments", "contiguous", "delay-boot", "extra"),
            *("gres-flags", "ignore-pbs", "mem-update", "no-kill"),
            *("oversubscribe", "parsable", "power", "prefer", "priority", "profile", "quiet"),
            *("reboot", "segment", "spread-segments", "stepmgr", "switches", "use-min-nodes"),
            *("verbose", "wait-all-nodes"),
        ),
        NO_EFFECT,
    ),
}
REFUSED = {
    "deadline": "pq cannot drop a job that would end too late. Remove the line.",
    "export-file": "pq cannot read variables from a file. Use --export or --env.",
    "gpus-per-socket": "pq counts GPUs per node. Use --gpus-per-node.",
    "spread-job": "pq takes as few nodes as it can. Give their number with -N.",
    "wait": "pq submit does not wait. Remove the line, and use `pq run`.",
    **dict.fromkeys(
        ("container", "container-id", "container-type"),
        "pq starts no container. Start it in the script.",
    ),
    **dict.fromkeys(("uid", "gid"), "tasks run as the owner of pq's server."),
    **dict.fromkeys(
        ("help", "usage", "version", "wrap"), "sbatch would not run the script. Remove the line."
    ),
    "test-only": "pq cannot tell when a job would start. Remove the option to run it.",
}
# The stand-in for sbatch acts on these itself, and keeps the labels for squeue and sacct.
OF_THE_STAND_IN = ("parsable", "quiet", "verbose", "wait", "comment", "ignore-pbs", "clusters")
LABELS = ("partition", "account", "qos", "comment")
LONG = frozenset((*AMOUNTS, *SETTINGS, *FOR_SRUN, *OF_THE_ALLOCATION, *IGNORED, *REFUSED))

# These take no value, or one only after an equals sign.
FLAGS = (
    *("consolidate-segments", "contiguous", "exclusive", "get-user-env", "help", "hold"),
    *("ignore-pbs", "nice", "no-kill", "no-requeue", "oom-kill-step", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "resv-ports"),
    *("spread-job", "spread-segments", "stepmgr", "test-only", "usage", "use-min-nodes"),
    *("verbose", "version", "wait"),
)
_SHORT = {
    **{"A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint"},
    **{"c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile"},
    **{"G": "gpus", "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill"},
    **{"L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks"},
    **{"O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos"},
    **{"S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose"},
    **{"W": "wait", "w": "nodelist", "x": "exclude"},
}
_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "share": "oversubscribe"}

# The variables that sbatch reads, less their SBATCH_. Those of ignored options are left out.
VARIABLES = {
    **{
        name.upper().replace("-", "_"): name
        for name in (
            *("batch", "clusters", "constraint", "container", "container-id", "container-type"),
            *("core-spec", "cpus-per-gpu"),
            *("distribution", "error", "exclusive", "export", "get-user-env", "gpu-bind"),
            *("gpu-freq", "gpus", "gpus-per-node", "gpus-per-task", "gres", "hint", "input"),
            *("job-name", "mem-bind", "mem-per-cpu", "mem-per-gpu", "network", "no-requeue"),
            *("open-mode", "output", "overcommit", "partition", "requeue", "signal", "spread-job"),
            *("thread-spec", "threads-per-core", "tres-bind", "tres-per-task", "wait"),
        )
    },
    **{"ARRAY_INX": "array", "MEM_PER_NODE": "mem", "TIMELIMIT": "time"},
}


def name_of(spelling: str) -> str | None:
    """An option's long name. Like sbatch, this takes any unambiguous start, such as `--part`."""
    if not spelling.startswith("--"):
        return _SHORT.get(spelling[1:])
    start = spelling[2:]
    if start in LONG:
        return start
    completions = {_OLD_NAMES.get(n, n) for n in (*LONG, *_OLD_NAMES) if n.startswith(start)}
    return completions.pop() if len(completions) == 1 else None
