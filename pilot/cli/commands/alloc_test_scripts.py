"""The POSIX shell scripts that `pq alloc test` runs as tasks. Each reports in lines led by `@`."""

from pilot.hardware.gpus import AMD, INTEL, NVIDIA

NODE = 'echo "@node $PQ_NODE_RANK"'

# A task has just one of these variables.
GPUS = f"""
for each in '{NVIDIA} nvidia-smi -L' '{AMD} rocminfo' '{INTEL} sycl-ls'; do
    set -- $each
    ids=$(printenv "$1") && break
done
variable=$1 tool=
shift
if command -v "$1" >/dev/null; then
    tool=$1
    "$@" 2>&1 | while IFS= read -r line; do printf '%s\\n' "@tool $PQ_WORKER_ID $line"; done
fi
echo "@gpus $PQ_WORKER_ID $variable $ids $tool"
"""

CORES = """
while read -r key value; do
    [ "$key" != Cpus_allowed_list: ] || echo "@cores $PQ_WORKER_ID $value"
done </proc/self/status
"""

# Its arguments are the variables' names.
SCRATCH = """
for name; do
    folder=$(printenv "$name") state=unset
    if [ -n "$folder" ]; then
        state=unwritable
        if file=$(mktemp "$folder/pq-test.XXXXXX"); then
            echo test >"$file" && state=writable
            rm -f "$file"
        fi
    fi
    printf '%s\\n' "@scratch $PQ_WORKER_ID $name $state $folder"
done
"""

_NAME_HOST = 'echo "@rank $(uname -n)"'

SRUN = f"srun sh -c '{_NAME_HOST}'"

# Given an argument, it shows only that it can be started.
_PROGRAM = (
    "int main(int argc, char **argv) { int one = 1, sum = 0; if (argc > 1) return 0; "
    "MPI_Init(0, 0); MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD); "
    'printf("@rank %s %d\\n", getenv("HOST"), sum); return MPI_Finalize(); }'
)

# Each rank builds its own copy, as the nodes may share no folder. Launchers get one line each.
MPI_BUILD = (
    "folder=$(mktemp -d 2>/dev/null || mktemp -d /tmp/pq-test.XXXXXX) || exit; "
    "trap 'rm -rf \"$folder\"' EXIT; trap 'exit 143' TERM; "
    "{ printf '#include <%s.h>\\n' mpi stdio stdlib; "
    f"printf '%s\\n' '{_PROGRAM}'; "
    '} >"$folder/test.c" && TMPDIR=$folder mpicc "$folder/test.c" -o "$folder/test"'
)
MPI_RANK = 'HOST=$(uname -n) "$folder/test"'

# Its arguments are the two above.
MPI = f"""
launcher=$(command -v mpirun || command -v mpiexec) program=none rank='{_NAME_HOST}'
if [ -n "$launcher" ] && command -v mpicc >/dev/null; then
    program=failed
    if sh -c "$1"' && "$folder/test" start'; then program=built rank="$1 && $2"; fi
fi
echo "@launcher $program $launcher"
[ -z "$launcher" ] || "$launcher" sh -c "$rank"
"""

# For the end of a script whose task is to keep its CPUs and GPUs.
HELD = '\necho "@held $PQ_NODE_RANK"; exec sleep 600'
