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
pq_options=("$@")
set --
HOSTNAME=$(uname -n)
cd ~ 2>/dev/null || cd /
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
_WORKER = """\
set -m
(
    trap : TERM
    {command} "${{pq_options[@]}}"
) </dev/null &
pq_worker=$!
set +m
trap 'pq_signalled=1; kill -TERM -- -$pq_worker 2>/dev/null' TERM INT HUP
while pq_signalled=; wait $pq_worker; pq_code=$?; [[ $pq_signalled ]]; do
    kill -0 $pq_worker 2>/dev/null || break
done
"""

_TEARDOWN = """\
trap '' TERM INT HUP
(eval {lines}) </dev/null || echo "pq: teardown failed on $HOSTNAME with exit code $?" >&2
"""


def node_script(order: Order, place: Place, options: Sequence[str] = ()) -> str:
    """The text of the node script, which gives the worker `options` and then its own arguments.

    Those arguments hold what is known only once the allocation starts: `--batch-id`, `--ends-at`.
    """
    queue = order.queue
    pq = queue.pq_command.strip() if queue.pq_command else shlex.join(place.pq_command)
    arguments = shlex.join([*_worker_arguments(order, place), *options])
    submitted = shlex.quote(f"{place.folder}/{_SUBMITTED}")
    parts = [_START, _JOB_ENVIRONMENT.format(submitted=submitted)]
    if queue.setup or queue.teardown or queue.pq_command:
        parts.append(_SHELL_FUNCTIONS)
    parts.append(_BASELINE)
    if queue.setup:
        parts.append(_SETUP.format(lines=shlex.quote(queue.setup)))
    if not queue.pq_command:  # after setup, which may mount it
        parts.append(_HAS_PQ.format(program=shlex.quote(place.pq_command[0])))
    parts.append(_WORKER.format(command=f'{pq} {arguments} --baseline-env "$pq_baseline"'))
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
