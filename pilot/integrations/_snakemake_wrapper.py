"""Runs the Snakemake that runs a job on its node, so that an exit in a `run:` block ends the job.

Snakemake runs the block in a thread, and waits for ever if `SystemExit` or `KeyboardInterrupt`
ends that. Stored jobs name this module, so it keeps its name and its arguments.
"""

import os
import shlex
import sys
from typing import Any

# It stands in for `python` before `-m snakemake`. With -P, no pilot.py of the workflow hides pq.
PYTHON = f"{shlex.quote(sys.executable)} -P -m pilot.integrations._snakemake_wrapper"


def main() -> None:
    from snakemake import cli
    from snakemake.executors import local
    from snakemake_interface_common.exceptions import WorkflowError

    run_rule = local.run_wrapper

    def run_to_an_end(rule: Any, *arguments: Any) -> None:
        try:
            run_rule(rule, *arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                raise WorkflowError(f"The rule {rule.name} ended with {error!r}.") from None

    local.run_wrapper = run_to_an_end
    # In a group, each `run:` block gets a further Snakemake.
    local.Executor.get_python_executable = lambda _: PYTHON
    del sys.argv[1:3]
    sys.path.insert(0, os.getcwd())  # as `python -m snakemake` has it
    cli.main()


if __name__ == "__main__":
    main()
