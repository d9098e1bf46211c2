"""PBS's commands. A task's own job id means that task, and any other goes to PBS."""

import re
import sys
from typing import NoReturn

from pilot.worker.wrappers.calling import Call, Failure, JobIds
from pilot.worker.wrappers.shares import read_ids

_ID = re.compile(r"(\d+)(?:\[([\d,-]*)\])?(?:\.[\w.@-]+)?")  # a number, any indexes, a server


def main(call: Call) -> int:
    ids = call.ids("PBS_")
    if call.name == "pbsdsh" and ids.own:
        raise Failure("it would leave the task's nodes. Use mpirun, or submit with --each-node.")
    if call.name == "qsub":
        _qsub(call, ids)
    own = {word for word in call.arguments if _is_own(word, ids)}
    siblings = {word for word in call.arguments if _is_in_array(word, call, ids)} - own
    others = [word for word in call.arguments if word not in own | siblings]
    if not (own or siblings):
        call.become()
    if siblings and call.name != "qdel":
        raise Failure("PBS does not know this task's array. Use `pq tasks`, `retry` or `modify`.")
    if call.name == "qstat":
        return _qstat(call, own, ids.own, ids.allocation)
    if call.name not in ("qdel", "qrerun", "qsig"):
        raise Failure("it would act on the whole allocation. Use `pq modify` or `pq cancel`.")
    has_others = any(word[:1].isdigit() and "." in word for word in others)
    code = call.output_of(others)[0] if has_others else 0
    for word in siblings:
        call.cancel_in_array(read_ids(_parts(word)[1] or ""))
    if call.name == "qsig":
        found = re.search(r"(?:^| )-s ?(\S+)", " ".join(others))
        if (signal := found[1] if found else "TERM") not in ("0", "SIGNULL"):
            call.signal_task(signal, "all")
    elif own:
        call.end_task("cancel" if call.name == "qdel" else "requeue")
    return code


def _parts(word: str) -> tuple[str, str | None]:
    """An id's number, and what it has in brackets. The number is empty if it is no id."""
    found = _ID.fullmatch(word)
    return (found[1], found[2]) if found else ("", None)


def _is_own(word: str, ids: JobIds) -> bool:
    if not ids.is_of_script:  # another server may have a job with the allocation's number
        return bool(word) and word in (ids.own, ids.own.partition(".")[0])
    return _parts(word) == _parts(ids.own)


def _is_in_array(word: str, call: Call, ids: JobIds) -> bool:
    """Whether it names the task's array, or tasks of it, by `PBS_ARRAY_ID` or by `PBS_JOBID`."""
    array, (number, indexes) = call.environment.get("PBS_ARRAY_ID"), _parts(word)
    if array is None or not number:
        return False
    is_pq_s = indexes is not None and "." not in word and number == _parts(array)[0]
    return is_pq_s or (ids.is_of_script and number == _parts(ids.own)[0])


def _qsub(call: Call, ids: JobIds) -> NoReturn:
    """Refuses a job that is to wait for this task, which PBS might drop without a word."""
    from pilot.directives.pbs import FLAGS, name_of  # late, as these import much
    from pilot.worker.wrappers.submit_options import read_submit

    options = read_submit("pbs", call.arguments, name_of, FLAGS)[1]
    lists = (option.value.partition("depend=")[2] for option in options if option.name == "W")
    parents = re.split("[:,]", ",".join(lists))
    if any(_is_own(word, ids) or _is_in_array(word, call, ids) for word in parents):
        raise Failure("a PBS job cannot wait for a task. Use `pq submit --after $PQ_JOB_ID`.")
    call.outside_the_task().become(program=call.real())


def _qstat(call: Call, forms: set[str], own: str, allocation: str) -> int:
    """Asks PBS about the allocation in the task's place."""
    if not allocation:
        raise Failure("the task is not in a PBS allocation. Ask `pq tasks $PQ_JOB_ID` instead.")
    code, text = call.output_of([allocation if word in forms else word for word in call.arguments])
    sys.stdout.write(text.replace(allocation, own))
    return code
