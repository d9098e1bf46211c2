"""Runs the node script once on each node of a PBS job.

pbsdsh starts a process per line of the node file, gives it almost no environment, always exits
with 0, and leaves at once when it is signalled. The scripts here make up for each of these.
"""

import math
import shlex

from autoalloc.backends.base import BackendError, Order
from autoalloc.backends.host import Host
from autoalloc.backends.pbs.request import request_of, shrinks
from autoalloc.backends.scratch import SCRATCH_VARIABLES
from autoalloc.backends.script import LOG, NODE_SCRIPT, save_submitted_environment

_ENVIRONMENT = "environment"
_PATIENCE = 30  # seconds for the workers to leave, beyond the queue's `grace`
_CACHE_PATIENCE = 60  # seconds for a cached qstat to show the job as running
_MOST_LAUNCHERS = 32
_OF_THE_LOGIN = "login-environment"
_NODE_FILE = "nodes"  # a copy of the job's, of which pbsdsh tells its processes nothing
_ON_NODE_SCRIPT = "on-node.sh"
_LAUNCH_SCRIPT = "launch.sh"

# The environment travels in a private file, as `qsub -V` shows every value in qstat and mangles
# shell functions. So does the umask: PBS's own would hide tasks' files from the user's group.
_NOT_SAVED = ("HOSTNAME", "TMPDIR", "NCPUS", "OMP_NUM_THREADS", "PWD", "OLDPWD", "SHLVL")
_SAVE_ENVIRONMENT = f"""\
unset {" ".join(_NOT_SAVED)}
mask=$(umask -p)
umask 077
{{ echo "$mask" && export -p && export -pf; }} >"$1"
"""

# What PBS and its hooks give the job wins over the server's values, apart from the account's own.
# The site's login files ran only for the launch script, which has saved what names the job.
# Each node has a log of its own, as NFS loses appends from several hosts. PBS signals a whole
# session, and the end of `cat` shows that it has.
_ON_NODE_START = f"""\
trap : TERM
of_the_job=$(unset PATH HOME USER LOGNAME SHELL LANG TZ PWD OLDPWD SHLVL; export -p)
source "$1/{_ENVIRONMENT}" 2>/dev/null
eval "$of_the_job"
source "$1/{_OF_THE_LOGIN}" 2>/dev/null
unset NCPUS OMP_NUM_THREADS
"""
_ON_NODE = f"""\
export PBS_NODEFILE=$1/{_NODE_FILE}
options=("${{@:3}}") shares=($2)
share=${{shares[PBS_NODENUM]:-0}}
if ((share && share < $(nproc))); then options+=(--cpus "$share"); fi
exec 9> >(trap : TERM; cat 2>/dev/null || : >"$1/signalled.$PBS_NODENUM")
export PBS_PQ_WITNESS=$!
bash "$1/{NODE_SCRIPT}" "${{options[@]}}" >>"$1/{LOG}.$PBS_NODENUM" 2>&1 9>&-
code=$?
: >"$1/left.$PBS_NODENUM"
exit $code"""

# For a whole node pq asks for one CPU, as it knows no more. The cgroups hook takes that literally.
_CHECK_WHOLE_NODE = f"""\
usable=$(unset OMP_THREAD_LIMIT; nproc) present=$(getconf _NPROCESSORS_ONLN)
if ((usable <= 2 && usable < present)); then
    echo "pq: PBS reserves all of $(uname -n), but confines the job to $usable of its $present \
CPUs. Give the queue a node's "'`cpus` and `mem`.' >>"$1/{LOG}.$PBS_NODENUM"
    exit 1
fi
"""

_LAUNCH = """\
#!/bin/bash
folder={folder}
nodes={nodes}
seconds={seconds}
if [[ ! -r $folder/{node_script} ]]; then
    echo "pq: $HOSTNAME cannot read $folder. Set PQ_DIR to a folder that the nodes share." >&2
    exit 1
fi
{redirect}PATH=$PATH:$(source "${{PBS_CONF_FILE:-/etc/pbs.conf}}" 2>/dev/null; echo "$PBS_EXEC/bin")

# A site's qstat may be a cache, which at first shows the job as pending, or not at all.
ask() {{ job=$(TZ=UTC0 timeout 10 qstat -f "$PBS_JOBID" 2>&1); }}
is_current() {{ [[ $job =~ \\ job_state\\ =\\ R ]]; }}
began_asking=$SECONDS
ask
while ! is_current && [[ $job =~ Job\\ Id ]] && ((SECONDS - began_asking < {cache_patience})); do
    sleep 2
    ask
done
waited=$((SECONDS - began_asking))
{if_unknown}[[ $seconds ]] && seconds=$((seconds - waited))
seconds_of() {{
    [[ $job =~ $1\\ =\\ ([0-9]+):([0-9]+):([0-9]+) ]] &&
        echo $((10#${{BASH_REMATCH[1]}} * 3600 + 10#${{BASH_REMATCH[2]}} * 60 + \
10#${{BASH_REMATCH[3]}}))
}}
if granted=$(seconds_of Resource_List.walltime); then
    used=$(seconds_of resources_used.walltime) || used=0
    # PBS measures a job every two minutes. Within that, and a tenth of the job, the date counts.
    if [[ $job =~ \\ stime\\ =\\ ([[:print:]]+) ]] && began=$(date -ud "${{BASH_REMATCH[1]}}" +%s)
    then
        lag=$(($(date +%s) - began - used))
        ((lag > 0 && lag <= 150 && (used || lag <= granted / 10))) && used=$((used + lag))
    fi
    ((used < waited)) && used=$waited
    if [[ ! $seconds ]] || ((granted - used < seconds)); then seconds=$((granted - used)); fi
fi
shares=
{find_shares}
(umask 077; for name in $(compgen -e); do
    [[ $name != PBS_* && ${{!name}} == *"$PBS_JOBID"* ]] ||
        [[ " {scratch} " == *" $name "* ]] && declare -p "$name"
done >"$folder/{of_the_login}")
cp "$PBS_NODEFILE" "$folder/{node_file}"
# In a file, since a launch hook cuts pbsdsh's arguments at their first line's end.
printf '%s\\n' {on_node} >"$folder/{on_node_script}" || exit
command=(/bin/bash "$folder/{on_node_script}" "$folder" "$shares" --batch-id "$PBS_JOBID")
command+=(${{seconds:+--seconds-left "$seconds@$(date +%s)"}})
firsts=($(awk '!seen[$1]++ {{ print NR - 1 }}' "$PBS_NODEFILE"))
if ((${{#firsts[@]}} < nodes)); then
    echo "pq: PBS gave ${{#firsts[@]}} of $nodes hosts. {spread_advice}" >&2
    exit 1
fi
{check_size}report=$folder/pbsdsh
# PBS signals the first node's processes itself, and pbsdsh passes the signal on to all that it
# started. A second one would end what a task starts in order to save its work. So the first node's
# pbsdsh is put out of reach, where a pbsdsh for each node is affordable.
signalled= code=0 launchers=() first=
trap 'signalled=1; kill -TERM "${{launchers[@]}}" 2>/dev/null' TERM INT HUP
lines=("${{firsts[@]:0:nodes}}")
if (({spares_first})); then
    setsid pbsdsh -n 0 -- "${{command[@]}}" >>"$report" &
    first=$! lines=("${{lines[@]:1}}")
fi
if [[ ! $first ]] && (($(wc -l <"$PBS_NODEFILE") == nodes)); then
    pbsdsh -- "${{command[@]}}" >>"$report" &
    launchers+=($!)
else
    for line in "${{lines[@]}}"; do
        pbsdsh -n "$line" -- "${{command[@]}}" >>"$report" &
        launchers+=($!)
    done
fi
for launcher in $first "${{launchers[@]}}"; do
    [[ $signalled ]] || wait "$launcher" || code=$?
done

if [[ $signalled ]]; then
    if [[ $first && ! -e $folder/signalled.0 ]]; then
        sleep 1
        [[ -e $folder/signalled.0 ]] || kill -TERM "$first" 2>/dev/null
    fi
    # PBS kills what is left as soon as this script ends, or else after its `kill_delay`.
    for ((tries = {patience} * 5; tries; tries--)); do
        left=("$folder"/left.*)
        [[ -e $left ]] && ((${{#left[@]}} >= nodes)) && break
        sleep 0.2
    done
    exit 143
fi
cat "$report"
failure=$(awk '/exit status/ {{ print ($NF > 256 ? $NF - 128 : $NF); exit }}' "$report")
exit "${{failure:-$code}}"
"""

# Each node's CPUs, from `exec_host = a/0*4+a/1+b/0*2`. An exclusive job has whole nodes.
_FIND_SHARES = r"""job=${job//$'\n\t'/}
if [[ ! $job =~ \.place\ =\ [[:graph:]]*excl && $job =~ \ exec_host\ =\ ([[:graph:]]+) ]]; then
    shares=$(awk -v RS=+ -F '[/*]' '
        !($1 in cpus) { hosts[++count] = $1 }
        { cpus[$1] += NF > 2 ? $3 : 1 }
        END { for (i = 1; i <= count; i++) print cpus[hosts[i]] }' <<<"${BASH_REMATCH[1]}")
fi
"""


# Only a listing of the running job tells how far PBS has shrunk it.
_SHORTEST = "is_current || job= seconds={seconds}\n"

# Where pq could not ask for chunks, the site decides how the totals are spread. Workers offer the
# queue's `cpus`, or else the shares in the command's fourth word.
_CHECK_SIZE = r"""refuse() {{
    echo "pq: PBS gave $1, but the queue declares $2. Ask for whole nodes." >&2
    exit 1
}}
((${{#firsts[@]}} == nodes)) || refuse "${{#firsts[@]}} hosts" $nodes
for share in $shares; do ((share >= {cpus})) || refuse "$share CPUs on a host" {cpus}; done
if [[ $job =~ Resource_List\.ngpus\ =\ ([0-9]+) ]] && ((BASH_REMATCH[1] < {gpus})); then
    refuse "${{BASH_REMATCH[1]}} GPUs" {gpus}
fi
if (({cpus})); then command[3]=; else command[3]=${{shares:-$NCPUS}}; fi
"""


def launch_script(order: Order, folder: str, *, keeps_log: bool = False) -> str:
    """The script for the job's first node. Workers end by the queue's walltime or the job's."""
    queue, walltime = order.queue, order.queue.walltime
    shortest = math.floor(order.min_walltime or 0) if shrinks(order) else 0
    is_loose = bool({"select", "place"} & set(queue.omit))
    is_unsized = not (queue.hosts or queue.cpus or "ncpus" in request_of(order).totals)
    sizes = {
        "cpus": queue.cpus or 0,
        "gpus": 0 if "ngpus" in queue.omit else queue.gpus * order.nodes,
    }
    advice = "The site must spread a job that omits select or place, or nodes must be 1."
    return _LAUNCH.format(
        spares_first=int(not queue.hosts and order.nodes <= _MOST_LAUNCHERS),
        cache_patience=min(shortest // 10, _CACHE_PATIENCE),
        if_unknown=_SHORTEST.format(seconds=shortest) if shortest else "",
        spread_advice=advice if is_loose else "The job needs place=scatter.",
        check_size=_CHECK_SIZE.format(**sizes) if is_loose else "",
        folder=shlex.quote(folder),
        nodes=order.nodes,
        patience=math.ceil(_PATIENCE + (order.queue.grace or 0)),
        seconds="" if walltime is None else math.ceil(walltime),
        node_script=NODE_SCRIPT,
        redirect=f'exec >>"$folder/{LOG}" 2>&1\n' if keeps_log else "",
        find_shares=_FIND_SHARES if queue.hosts or is_loose else "",
        node_file=_NODE_FILE,
        on_node=shlex.quote(_ON_NODE_START + _CHECK_WHOLE_NODE * is_unsized + _ON_NODE),
        on_node_script=_ON_NODE_SCRIPT,
        of_the_login=_OF_THE_LOGIN,
        scratch=" ".join((*SCRATCH_VARIABLES, *order.queue.scratch)),
    )


async def has_started(host: Host, order: Order) -> bool:
    return bool(await host.read(order, _NODE_FILE))


async def save_environment(host: Host, folder: str) -> None:
    """Saves the environment in which `host` runs commands, for the workers to load."""
    done = await host.run(["bash", "-c", _SAVE_ENVIRONMENT, "pq", f"{folder}/{_ENVIRONMENT}"])
    if done.code:
        raise BackendError(done.message)
    await save_submitted_environment(host, folder, _NOT_SAVED)


async def prepare_launch(host: Host, order: Order) -> list[str]:
    """Writes the launch script for the job that the server runs in, and returns its command."""
    folder = host.place(order).folder
    await save_environment(host, folder)
    await host.write(order, _LAUNCH_SCRIPT, launch_script(order, folder))
    return ["bash", f"{folder}/{_LAUNCH_SCRIPT}"]
