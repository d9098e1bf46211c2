#!/bin/bash
# Runs a 2-node task on a named queue of this machine, and leaves nothing behind. `make demo` runs it.
set -euo pipefail
examples=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
export PQ_DIR=$scratch/state
trap 'pq server stop --force || true; rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$examples"/{queues.yaml,task.sh} .

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show cat queues.yaml
show pq alloc load queues.yaml
show pq submit --alloc pair --nodes 2 task.sh
show pq wait last --timeout 2m
show pq logs last
show pq tasks last
show pq alloc list
echo
