"""The bash script that runs once on each node of an allocation: setup, the worker, teardown.

Only `setup`, `teardown` and `pq_command` are code. Every other value is quoted.
"""

import shlex
from collections.abc import Sequence

from autoalloc.backends.base import BackendError, Order
from autoalloc.backends.host import Host, Place

NODE_SCRIPT = "node.sh"
LOG = "log"
_SUBMITTED = "submitted"  # the environment that the allocation was submitted with

# HOSTNAME is set anew, as a launcher passes on that of the node where it was started.
_START = """\
#!/bin/bash
HOSTNAME=$(uname -n)
cd ~ 2>/dev/null || cd /
"""

# The time left is counted on the uptime clock, in hundredths of seconds. The launcher's date only
# tells how long the launch took, and is ignored if that would be more than a start-up's margin.
_TIME_LEFT = """\
pq_clock() {
    IFS=' ' read -r pq_now _ 2>/dev/null </proc/uptime || pq_now=${SECONDS}00
    pq_now=$((10#${pq_now/./}))
}
pq_options=() pq_end=
while (($#)); do
    if [[ $1 == --seconds-left ]]; then
        pq_left=${2%@*} pq_delay=$(($(date +%s) - ${2#*@}))
        ((pq_delay < 0 || pq_delay > 120 || pq_delay > pq_left / 10)) && pq_delay=0
        pq_clock
        pq_end=$((pq_now + (pq_left - pq_delay) * 100))
        shift
    else
        pq_options+=("$1")
    fi
    shift
done
"""

# Saves the job's environment, so that the worker can pass on to tasks what the site added to it.
# The paths are in variables, since a worker of an older release would refuse an option.
_JOB_ENVIRONMENT = """\
pq_job=$(mktemp 2>/dev/null || mktemp -p /tmp) || exit
env -0 >"$pq_job" || exit
export PQ_JOB_ENVIRONMENT=$pq_job PQ_SUBMITTED_ENVIRONMENT={submitted}
"""

# A batch shell reads no profile, so it may lack the functions that setup lines rely on.
_SHELL_FUNCTIONS = """\
if ! declare -F module >/dev/null && [[ -r /etc/profile ]]; then
    pq_path=$PATH
    source /etc/profile >/dev/null 2>&1 </dev/null
    PATH=$pq_path:$PATH
fi
declare -F conda >/dev/null || conda() {
    unset -f conda
    pq_hook=$("${CONDA_EXE:-conda}" shell.bash hook) && eval "$pq_hook" && conda "$@"
}
"""

# Saves the environment before `setup`, so that the worker can pass on to tasks what it changed.
_BASELINE = """\
pq_baseline=$(mktemp 2>/dev/null || mktemp -p /tmp) || exit
trap 'command -p rm -f -- "$pq_baseline" "$pq_job"' EXIT
env -0 >"$pq_baseline" || exit
"""

# Stops at the first line of `setup` that fails. Unlike `set -e`, it ignores failures inside
# functions and sourced files, which are normal in `module` and `conda`.
_SETUP = """\
pq_failed() {{
    [[ $3 == "$pq_depth" ]] || return 0
    echo "pq: setup failed on $HOSTNAME with exit code $1: $2" >&2
    exit "$1"
}}
pq_depth=${{#BASH_SOURCE[@]}}
pq_setup={lines}
trap 'pq_failed $? "$BASH_COMMAND" ${{#BASH_SOURCE[@]}}' ERR
eval "$pq_setup" </dev/null
trap - ERR
set +eu
"""

_HAS_PQ = """\
pq_program={program}
if [[ ! -x $pq_program ]]; then
    echo "pq: $HOSTNAME has no $pq_program. Install pq there, and set the queue's pq_command." >&2
    exit 127
fi
"""

# The worker gets a process group of its own, so that signals reach it through any `pq_command`.
# What it needs to know of this script is in a variable, since a worker of an older release would
# refuse an option. Being in the baseline too, that does not pass for a change made by `setup`.
#
# A worker that is killed or crashes is started again. Each end within a minute of the start costs
# patience: little after SIGKILL or a shortage of processes (75, or ZeroMQ's abort), else much.
# Bash itself exits with 126 or 254 when it cannot fork.
_WORKER = """\
pq_script= pq_starts=0 pq_patience=9 pq_pause=25 pq_ending= pq_worker=
read -r pq_script 2>/dev/null </proc/sys/kernel/random/uuid || pq_script=$HOSTNAME-$$-$RANDOM
trap 'pq_signalled=1 pq_ending=1; [[ $pq_worker ]] && kill -TERM -- -$pq_worker 2>/dev/null' \\
    TERM INT HUP
pq_run() {{
    set -m
    ("$@") </dev/null &
    pq_worker=$!
    set +m
    [[ $pq_ending ]] && kill -TERM -- -$pq_worker 2>/dev/null
    while pq_signalled=; wait $pq_worker; pq_status=$?; [[ $pq_signalled ]]; do
        kill -0 $pq_worker 2>/dev/null || break
    done
    pq_worker=
}}
pq_work() {{
    trap : TERM
    trap '(($? == 126 || $? == 254)) && exit 75' EXIT
    pq_left=${{pq_end:+$((pq_end - pq_now))}}
    [[ $pq_left ]] && pq_options+=(--ends-at $(($(command -p date +%s) + (pq_left + 99) / 100)))
    export PQ_NODE_SCRIPT="$pq_script $pq_starts $pq_now $pq_left"
    printf 'PQ_NODE_SCRIPT=%s\\0' "$PQ_NODE_SCRIPT" 2>/dev/null >>"$pq_baseline"
    {command} "${{pq_options[@]}}"
    pq_status=$?
    trap - EXIT
    exit $pq_status
}}
pq_clock
{walltime}while
    pq_began=$pq_now pq_starts=$((pq_starts + 1))
    pq_run pq_work
    pq_code=$pq_status
    [[ ! $pq_ending && " 0 2 126 127 " != *" $pq_code "* ]]
do
    pq_clock
    ((pq_now - pq_began < 6000)) || pq_patience=9 pq_pause=25
    pq_patience=$((pq_patience - (pq_code == 137 || pq_code == 134 || pq_code == 75 ? 1 : 3)))
    ((pq_patience > 0)) && [[ ! $pq_end || $pq_end -gt $((pq_now + pq_pause)) ]] || break
    echo "pq: the worker on $HOSTNAME ended with exit code $pq_code. Starting it again." >&2
    pq_run command -p sleep ${{pq_pause}}e-2
    [[ $pq_ending ]] && break
    pq_pause=$((pq_pause < 1600 ? pq_pause * 2 : pq_pause))
    pq_clock
done
"""

_WALLTIME = "[[ $pq_end && $pq_end -lt $((pq_now + {0})) ]] || pq_end=$((pq_now + {0}))\n"

_TEARDOWN = """\
trap '' TERM INT HUP
(eval {lines}) </dev/null || echo "pq: teardown failed on $HOSTNAME with exit code $?" >&2
"""


def node_script(
    order: Order, place: Place, options: Sequence[str] = (), *, keeps_walltime: bool = False
) -> str:
    """The text of the node script, which gives the worker `options` and then its own arguments.

    Those arguments hold what is known only once the allocation starts: `--batch-id`, and
    `--seconds-left SECONDS@DATE`, which the script turns into the worker's deadline. With
    `keeps_walltime`, no batch system does, and the walltime counts from the first worker's start.
    """
    queue = order.queue
    pq = queue.pq_command.strip() if queue.pq_command else shlex.join(place.pq_command)
    walltime = ""
    if keeps_walltime and queue.walltime is not None:
        options = [*options, "--walltime", seconds(queue.walltime)]
        walltime = _WALLTIME.format(round(queue.walltime * 100))
    arguments = shlex.join([*_worker_arguments(order, place), *options])
    submitted = shlex.quote(f"{place.folder}/{_SUBMITTED}")
    parts = [_START, _TIME_LEFT, _JOB_ENVIRONMENT.format(submitted=submitted)]
    if queue.setup or queue.teardown or queue.pq_command:
        parts.append(_SHELL_FUNCTIONS)
    parts.append(_BASELINE)
    if queue.setup:
        parts.append(_SETUP.format(lines=shlex.quote(queue.setup)))
    if not queue.pq_command:  # after setup, which may mount it
        parts.append(_HAS_PQ.format(program=shlex.quote(place.pq_command[0])))
    command = f'{pq} {arguments} --baseline-env "$pq_baseline"'
    parts.append(_WORKER.format(command=command, walltime=walltime))
    if queue.teardown:
        parts.append(_TEARDOWN.format(lines=shlex.quote(queue.teardown)))
    return "".join(parts) + "exit $pq_code\n"


async def save_submitted_environment(host: Host, folder: str, less: Sequence[str] = ()) -> None:
    """Saves the environment in which `host` runs commands, without the variables in `less`."""
    code = 'umask 077; file=$1; shift; unset "$@"; env -0 >"$file"'
    done = await host.run(["bash", "-c", code, "pq", f"{folder}/{_SUBMITTED}", *less])
    if done.code:
        raise BackendError(done.message)


def with_node_script(batch_script: str, node: str) -> str:
    """Both scripts as one text, for `Backend.describe`."""
    return f"{batch_script}\n# {NODE_SCRIPT}, which runs once on each node:\n{node}"


def seconds(duration: float) -> str:
    """A duration as the worker's options take it."""
    return f"{_plain(duration)}s"


def _plain(number: float) -> str:
    return f"{number:.4f}".rstrip("0").rstrip(".")


def _worker_arguments(order: Order, place: Place) -> list[str]:
    queue = order.queue
    words = ["--dir", place.pq_dir, "worker", "start", "--allocation", order.token]
    words += ["--idle-timeout", seconds(queue.idle_timeout)]
    if queue.cpus is not None:
        words += ["--cpus", str(queue.cpus)]
    words += ["--gpus", str(queue.gpus)]
    if queue.mem is not None:
        words += ["--mem", f"{queue.mem}B"]
    if queue.hyperthreads:
        words.append("--hyperthreads")
    for tag in queue.tags:
        words += ["--tag", tag]
    for name, amount in queue.resources.items():
        words += ["--resource", f"{name}={_plain(amount)}"]
    if queue.grace is not None:
        words += ["--grace", seconds(queue.grace)]
    for name in queue.scratch:
        words += ["--scratch", name]
    if place.access:
        words += ["--access", place.access]
    return words
