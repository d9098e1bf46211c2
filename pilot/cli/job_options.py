"""The options of `submit` and `run`. Values stay text here: `pilot.model.options` reads them."""

from collections.abc import Sequence
from typing import Any

from pilot.model.options import REPEATABLE, spelled

# Keyword, what its value is called (None for a flag), and help.
SECTIONS: dict[str, tuple[tuple[str, str | None, str], ...]] = {
    "Where, and with what (amounts are per node)": (
        ("alloc", "NAME[,NAME]", "Only in these queues, or on workers with that name."),
        ("nodes", "N", "N nodes at once; whole ones, unless --cpus is given."),
        ("cpus", "N", "Physical cores.  [default: one per rank]"),
        ("gpus", "N", "GPUs, or a share of one such as 0.25."),
        ("mem", "SIZE[,SIZE]", "Memory, such as 4G; over it, stop, or try the next."),
        ("resources", "NAME=N", "A numeric resource, used up while it runs. Repeatable."),
        ("tags", "NAME", "Only where this tag is. Repeatable."),
        ("not_tags", "NAME", "Never where this tag is. Repeatable."),
        ("ranks_per_node", "N", "MPI or torchrun processes, which share the CPUs."),
        ("each_node", None, "Start the command on every node, not the first alone."),
        (
            "alternatives",
            "'KEY=VALUE ...'",
            "Another way to run, as in 'gpus=0 cpus=4'. Repeatable.",
        ),
        ("no_check", None, "Accept a job that nothing known can run yet."),
    ),
    "Time (90s, 2h30m, 1.5h, 01:30:00, 1-00:00:00)": (
        ("time", "D[,D]", "Start where D is left; then stop, or try the next D."),
        ("min_time", "D", "Start only where D is left before the signal."),
        ("signal", "SIG@D", "Signal D before its time runs out; exit 75 continues."),
        ("grace", "D", "From SIGTERM to SIGKILL.  [default: the queue's, or 10s]"),
    ),
    "Arrays": (
        ("array", "RANGES", "A task per index, such as 1-100,200-300:10."),
        ("each_line", "FILE", "A task per non-blank line; - is standard input."),
        ("from_json", "FILE", "A task per item of a JSON list."),
        ("max_parallel", "N", "At most N of its tasks at once."),
        ("max_per_node", "N", "At most N of its tasks at once on each node."),
        ("max_fails", "N", "Cancel the rest after N failures."),
    ),
    "Order and reruns": (
        ("after", "JOB[.TASK]", "After that job or task finished. Repeatable."),
        ("after_any", "JOB[.TASK]", "After it ended in any way. Repeatable."),
        ("after_each", "JOB", "Each task after that array's same task. Repeatable."),
        ("hold", None, "Wait for `pq release`."),
        ("begin", "WHEN", "Not before, such as 2h, 18:00 or 2027-01-05T08:00."),
        ("priority", "N", "Higher runs first.  [default: 0]"),
        ("retries", "N", "Reruns after a failure.  [default: 0]"),
        ("max_restarts", "N", "Reruns after a lost worker or walltime.  [default: 3]"),
        ("key", "TEXT", "The same key again returns the first job."),
    ),
    "Surroundings and output": (
        ("name", "TEXT", "[default: the program's name]"),
        ("campaign", "NAME", "A label, selected as @NAME.  [default: $PQ_CAMPAIGN]"),
        ("notify", None, "Run the server's `notify` line when the job ends."),
        ("cwd", "FOLDER", "Where it runs; may hold {task}, {entry}.  [default: here]"),
        ("env", "NAME=VALUE", "Set a variable; may hold {task}, {entry}. Repeatable."),
        ("clean_env", None, "Pass on only the basic variables, such as HOME and PATH."),
        ("tmpdir", None, "Give each attempt a private TMPDIR."),
        ("stdin", "PATH", "Its input; - stores pq's own.  [default: none]"),
        ("stdout", "PATH", "May hold {job}, {task}, {attempt}, {name}; none discards."),
        ("stderr", "PATH", "Likewise."),
    ),
}


def read_plain(arguments: Sequence[str]) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """The command and the options as click would read them, but without its slow import.

    None for all that click must explain, or might read otherwise.
    """
    known = {spelled(row[0]): row for section in SECTIONS.values() for row in section}
    words, options = list(arguments), dict[str, Any]()
    while words and words[0].startswith("-") and words[0] != "-":
        if (word := words.pop(0)) == "--":
            break
        name, equals, text = word.partition("=")
        if name not in known:
            return None
        keyword, value_name, _ = known[name]
        if value_name is None:
            if equals:
                return None
            options[keyword] = True
            continue
        if not equals:
            if not words or (words[0].startswith("-") and words[0] != "-"):
                return None
            text = words.pop(0)
        options[keyword] = (*options.get(keyword, ()), text) if keyword in REPEATABLE else text
    return tuple(words), options
