"""The largest inputs that pq takes. `docs/guarantees.md` lists them for users."""

MIB = 1 << 20

MESSAGE_BYTES = 256 * MIB
COMMAND_BYTES = 2 * MIB  # what Linux passes to a program by default
ENVIRONMENT_BYTES = 2 * MIB
ENTRY_BYTES = 128 * 1024 - 16  # Linux's limit for one variable, less "PQ_ENTRY="
SCRIPT_BYTES = INPUT_BYTES = 16 * MIB  # what is stored of a batch script, and of `--stdin -`
# Only for jobs without a lease: a pickled function with its arguments, and its result.
CALL_BYTES = 64 * MIB
RESULT_BYTES = 64 * MIB
QUEUE_FILE_BYTES = MIB
ARRAY_TASKS = 100_000_000
TASK_ID = 2**53  # exact in every JSON reader
NAME_CHARACTERS = 1024  # job names and keys
NESTING = 100  # of JSON and YAML input
AMOUNT = 10**12  # nodes, CPUs, GPUs and numeric resources
SIZE_BYTES = 2**62
DURATION_SECONDS = 100 * 365 * 86400
