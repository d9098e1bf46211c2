"""What a job with `--pty` cannot have: it is one task, run once, on its caller's terminal."""

from pilot.model.errors import Refused
from pilot.model.job import DISCARD, JobSpec, Template

_ONCE = "runs the task only once"


def check_interactive(template: Template, spec: JobSpec) -> None:
    grows = any(request.more_mem or request.more_time for request in template.requests)
    is_array = spec.array is not None or spec.entries is not None
    is_logged = {template.stdout, template.stderr} != {DISCARD}
    for is_given, option, why in (
        (is_array or template.interpreter, "an array", "is for a single task"),
        (template.each_node, "--each-node", "starts the command on the first node alone"),
        (template.stdin or template.input is not None, "--stdin", "reads from the terminal"),
        (is_logged, "--stdout or --stderr", "writes to the terminal"),
        (template.retries, "--retries", _ONCE),
        (template.max_restarts, "--max-restarts", _ONCE),
        (template.signal is not None, "--signal", _ONCE),
        (grows, "a second value of --mem or --time", _ONCE),
        (spec.key is not None, "--key", "needs a new job each time"),
    ):
        if is_given:
            raise Refused(f"--pty {why}, so it does not go with {option}. Leave one of them out.")
