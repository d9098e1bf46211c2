# shellcheck shell=bash
# Helpers for the command lines in stand_ins.txt.
export SBATCH_ACCOUNT=proj SBATCH_QOS=normal SBATCH_TIMELIMIT=10 SBATCH_MEM_PER_NODE=200

# Prints the command, its output and its exit code. A failure must say why.
t() {
    echo "\$ $*"
    "$@" 2>.stderr
    code=$?
    [[ $code == 0 || -s .stderr || $* == *--wait* ]] || echo "it gave no reason"
    echo "[$code]"
}
sorted() { "$@" | sort; return "${PIPESTATUS[0]}"; }
s() { t sorted "$@"; }
job() { sbatch --parsable "$@"; }

record() {
    local fields='JobId|JobName|Array.*|UserId|GroupId|Nice|Account|QOS|JobState|Reason|Requeue'
    fields+='|Restarts|ExitCode|RunTime|TimeLimit|SubmitTime|StartTime|EndTime|Partition|NodeList'
    fields+='|BatchHost|NumCPUs|NumTasks|CPUs/Task|MinMemoryNode|Command|WorkDir|Std.*|TresPerNode'
    scontrol show job "$1" | tr ' ' '\n' | grep -E "^($fields)="
}

until_it_says() {
    local deadline=$((SECONDS + 90))
    until "${@:2}" 2>/dev/null | grep -q "$1"; do
        ((SECONDS < deadline)) || { echo "never '$1' from: ${*:2}" >&2 && exit 1; }
        sleep 0.5
    done
}
reaches() { until_it_says "^$2$" squeue -h -t all -j "$1" -o %t; }
pends() { until_it_says "$2" squeue -h -j "$1" -o %r; }
recorded() { until_it_says "^$2" sacct -X -n -P -j "$1" -o state; }
says() { until_it_says "$2" cat "slurm-$1.out"; }
