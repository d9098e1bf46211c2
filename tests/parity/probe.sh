#!/bin/bash
# What the scripts of the table print. Run as a program, this says where a rank is.

# show NAME...: these variables, less their SLURM_.
show() {
    local name full
    for name; do
        full=SLURM_$name
        [[ $name != _* ]] || full=${name#_}
        echo "$name=${!full-unset}"
    done
}

# The variables that describe a job's size.
size() {
    show NNODES JOB_NUM_NODES NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK \
        CPUS_ON_NODE JOB_CPUS_PER_NODE GPUS_ON_NODE GPUS GPUS_PER_NODE
}

# The node's own numbers of the GPUs in use. Where devices are confined, ids count only those left.
gpus() {
    local n id allowed=() found=()
    for n in 0 1 2 3; do
        [[ $(LC_ALL=C cat /run/gpu$n 2>&1) == *permitted* ]] || allowed+=("$n")
    done
    for id in ${CUDA_VISIBLE_DEVICES//,/ }; do found+=("${allowed[id]}"); done
    (IFS=,; echo "${found[*]}")
}

where() {
    local step=${SLURM_STEP_ID##-*} # Slurm 26.05 gives the script itself a negative one
    local rank=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${step:+$SLURM_PROCID}}} host
    host=$(uname -n)
    echo "${1:-rank ${rank:-none}} on $host cpus<$host:$(taskset -pc $$ | cut -d' ' -f6)> gpus<$host:$(gpus)>"
}

# attempt COMMAND...: whether it succeeds.
attempt() { if "$@" 2>/dev/null; then echo succeeded; else echo failed; fi; }

# meet COUNT: waits until so many have called this, which shows that they run at once.
meet() {
    local met=$SHARED/met
    echo >>"$met"
    for _ in {1..200}; do
        (($(wc -l <"$met") < $1)) || return 0
        sleep 0.1
    done
    echo "only $(wc -l <"$met") of $1 met"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    where "${1:-}"
    [[ ! $2 ]] || meet "$2"
fi
