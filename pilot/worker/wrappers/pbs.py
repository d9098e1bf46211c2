"""PBS's commands. A task's own job id means that task, and any other goes to PBS."""

import re
import sys

from pilot.worker.wrappers.calling import Call, Failure


def main(call: Call) -> int:
    ids = call.ids("PBS_")
    if call.name == "pbsdsh" and ids.own:
        raise Failure("it would leave the task's nodes. Use mpirun, or submit with --each-node.")
    forms = {ids.own, ids.own.partition(".")[0]} - {""}
    array = call.environment.get("PBS_ARRAY_ID", "\0")
    others = [word for word in call.arguments if word not in forms]
    if call.name == "qsub":
        parents = {each for word in others if "depend=" in word for each in re.split("[:,]", word)}
        if parents & {*forms, array}:
            raise Failure("a PBS job cannot wait for a task. Use `pq submit --after $PQ_JOB_ID`.")
        call.outside_the_task().become(program=call.real())
    if array in others:
        if call.name != "qdel":
            raise Failure(
                "PBS does not know this task's array. Use `pq tasks`, `retry` or `modify`."
            )
        call.cancel_in_array(())
        others.remove(array)
    if others == call.arguments:
        call.become()
    if call.name == "qstat":
        return _qstat(call, forms, ids.own, ids.allocation)
    if call.name not in ("qdel", "qrerun", "qsig"):
        raise Failure("it would act on the whole allocation. Use `pq modify` or `pq cancel`.")
    has_others = any(word[:1].isdigit() and "." in word for word in others)
    code = call.output_of(others)[0] if has_others else 0
    if call.name == "qsig":
        signal = others[others.index("-s") + 1] if "-s" in others[:-1] else "TERM"
        call.ask_worker("signal", signal, "all")
    elif forms.intersection(call.arguments):
        call.ask_worker("cancel" if call.name == "qdel" else "requeue")
    return code


def _qstat(call: Call, forms: set[str], own: str, allocation: str) -> int:
    """Asks PBS about the allocation in the task's place."""
    if not allocation:
        raise Failure("the task is not in a PBS allocation. Ask `pq tasks $PQ_JOB_ID` instead.")
    code, text = call.output_of([allocation if word in forms else word for word in call.arguments])
    sys.stdout.write(text.replace(allocation, own))
    return code
