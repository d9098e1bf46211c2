#!/bin/sh
# A sweep over a file's lines, and a summary that waits for it. Arguments go to both submissions:
#   sh sweep.sh                on a workstation
#   sh sweep.sh --alloc cpu    on a cluster
set -eu

printf '%s\n' 0.1 0.01 0.001 >rates.txt
sweep=$(pq submit "$@" --name sweep --each-line rates.txt --retries 1 --stdout 'loss/{task}' -- \
    sh -c 'awk -v r="$PQ_ENTRY" "BEGIN { print (log(r) + 4.5) ^ 2, r }"')
pq run "$@" --name best --after "$sweep" -- \
    sh -c 'echo "best rate: $(sort -g loss/* | head -1 | cut -d" " -f2)"'
