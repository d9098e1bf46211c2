"""Slurm's other commands. A task's own job id means that task, and any other goes to Slurm."""

import getopt
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from autoalloc.backends.system import clock, host_list
from pilot.model.own_variables import AS_SLURM, without_pq_s
from pilot.worker.wrappers.calling import PROGRAMS, Call, Failure, JobIds
from pilot.worker.wrappers.shares import read_ids

_SCANCEL_SHORT = "A:bcfHiM:n:p:Qq:R:s:t:u:Vvw:"
_SCANCEL_LONG = (
    *("batch", "cron", "ctld", "full", "help", "hurry", "interactive", "me", "quiet", "usage"),
    *("verbose", "version", "account=", "clusters=", "jobname=", "name=", "nodelist=", "qos="),
    *("partition=", "reservation=", "sibling=", "signal=", "state=", "user=", "wckey="),
)
_NO_FILTER = {"-Q", "--quiet", "-v", "--verbose", "--ctld", "-H", "--hurry"}
_READING = ("show", "listpids", "pidinfo", "ping", "version", "wait_job")


def main(call: Call) -> int:
    ids = call.ids("SLURM_")
    if call.name == "nproc":
        _count_cpus(call, ids)
    if not ids.own and AS_SLURM in call.variables_of_task():
        raise Failure("the task's PQ_ variables are gone, and without them it cannot reach pq.")
    if not ids.own or call.name == "sinfo":
        call.become()
    if call.name == "scancel":
        return _scancel(call, ids)
    if call.name == "sbcast":
        return _broadcast(call)
    if call.name == "sbatch":
        return _sbatch(call, ids)
    if _names_its_array(call, _own_id(call.environment, ids), call.arguments):
        raise Failure("Slurm does not know this task's array. Use `pq tasks`, `retry` or `modify`.")
    return _scontrol(call, ids) if call.name == "scontrol" else _query(call, ids)


def _own_id(environment: Mapping[str, str], ids: JobIds) -> re.Pattern[str]:
    """Finds the task's id within a word. In an array, JOB_TASK is one too."""
    forms = [ids.own]
    if job := environment.get("SLURM_ARRAY_JOB_ID"):
        forms.append(f"{job}_{environment.get('SLURM_ARRAY_TASK_ID')}")
    return re.compile(rf"(?:(?<=-[jd])|(?<![\w.]))(?:{'|'.join(map(re.escape, forms))})(?!\w)")


def _names_its_array(call: Call, own: re.Pattern[str], words: Iterable[str]) -> bool:
    """Whether a word holds the id of the task's array, which to Slurm would be some other job."""
    job = call.environment.get("SLURM_ARRAY_JOB_ID")
    array = re.compile(rf"(?:(?<=-[jd])|(?<![\w.%-])){job}(?![\da-zA-Z])")
    return bool(job) and any(array.search(own.sub("", word)) for word in words)


def _scancel(call: Call, ids: JobIds) -> int:
    environment, own = call.environment, _own_id(call.environment, ids)
    try:
        pairs, words = getopt.gnu_getopt(call.arguments, _SCANCEL_SHORT, _SCANCEL_LONG)
    except getopt.GetoptError as error:
        raise Failure(f"{error}.") from None
    given = dict(pairs)
    names = [value for option, value in pairs if option in ("-n", "--name", "--jobname")]
    if environment.get("SLURM_JOB_NAME") in names:
        raise Failure("Slurm does not know pq's jobs by name. Give their id, or use `pq cancel`.")
    array, others, siblings, own_steps = environment.get("SLURM_ARRAY_JOB_ID"), [], [], set()
    for target in (each for word in words for each in re.split(r",(?![^[]*\])", word)):
        job, _, step = target.partition(".")
        if own.fullmatch(job) and step in ("", "batch"):
            own_steps.add(step)
        elif own.fullmatch(job) and step == environment.get("SLURM_STEP_ID"):
            others.append(f"{ids.allocation}.{step}")
        elif (
            found := array and not step and re.fullmatch(rf"{array}(?:_\[?([\d,-]+)\]?|_\*)?", job)
        ):
            siblings.append(read_ids(found[1] or ""))
        elif own.fullmatch(job) or _names_its_array(call, own, [job]):
            raise Failure(f"pq cannot tell which step or tasks {target} is. End its srun instead.")
        else:
            others.append(target)
    options = [word for name, value in pairs for word in (name, value) if word]
    if not (own_steps or siblings):
        call.become([*options, *others])
    of_signals = () if siblings else ("-s", "--signal", "-b", "--batch", "-f", "--full")
    if unfit := given.keys() - {*_NO_FILTER, *of_signals}:
        raise Failure(
            f"{min(unfit)} does not work with these ids, which are pq's. See `pq cancel`."
        )
    code = call.output_of([*options, *others])[0] if others else 0
    for tasks in siblings:
        call.cancel_in_array(tasks)
    signal = given.get("-s") or given.get("--signal") or "KILL"
    if own_steps and signal.upper().removeprefix("SIG") in ("KILL", "9"):
        call.end_task("cancel")
    elif own_steps:
        to = "shell" if "batch" in own_steps or given.keys() & {"-b", "--batch"} else "steps"
        call.signal_task(signal, "all" if given.keys() & {"-f", "--full"} else to)
    return code


def _scontrol(call: Call, ids: JobIds) -> int:
    own = _own_id(call.environment, ids)
    words = [word.lower() for word in call.arguments if not word.startswith("-")]
    if words[:1] == ["show"] and words[1:2] and words[1].startswith("host"):
        return _host_names(call, words)
    if not words or not any(map(own.search, words[1:])):
        call.become()
    if words[0] == "requeue" and len(words) == 2 and own.fullmatch(words[1]):
        call.end_task("requeue")
        return 0
    if words[:2] == ["write", "batch_script"] and ids.is_of_script:
        body = json.loads(call.ask_worker("describe"))["body"]
        path = (
            call.arguments[-1] if len(words) > 3 or "-" in call.arguments else f"slurm-{ids.own}.sh"
        )
        with open(1 if path == "-" else path, "w", errors="surrogateescape") as file:
            file.write(body)
        return 0
    if not any(command.startswith(words[0]) for command in _READING):
        raise Failure(
            f"{words[0]} would act on the whole allocation. Use `pq modify` or `pq cancel`."
        )
    if ids.is_of_script and words[1].startswith("job") and "--json" not in call.arguments:
        return _show_job(call, ids)
    return _query(call, ids)


def _host_names(call: Call, words: Sequence[str]) -> int:
    """Scripts list their nodes so, also where the task runs without Slurm."""
    if call.ids("SLURM_").allocation or not "hostnames".startswith(words[1]):
        call.become()
    listed = (
        call.arguments[-1] if len(words) > 2 else call.environment.get("SLURM_JOB_NODELIST", "")
    )
    print(*host_list(listed), sep="\n")
    return 0


def _facts(call: Call, ids: JobIds) -> dict[str, str]:
    """The task's own values for the fields of `scontrol show job`."""
    environment, task = call.environment, json.loads(call.ask_worker("describe"))
    now, start, end = time.time(), task["start"], task["end"]
    megabytes = -(-task.get("mem", 0) >> 20)  # an older worker does not say
    mem = f"{megabytes}M" if megabytes % 1024 else f"{megabytes >> 10}G"
    return {
        **{"JobId": ids.own, "JobName": task["name"], "JobState": "RUNNING"},
        **{"Requeue": str(int(task["requeue"])), "Restarts": str(task["restarts"])},
        **{"RunTime": clock(round(now - start)), "TimeLimit": clock(end and round(end - start))},
        **{"StartTime": _date(start), "EndTime": _date(end)},
        "TimeLeft": clock(end and round(end - now)),
        "NodeList": environment.get("SLURM_JOB_NODELIST", ""),
        "BatchHost": environment.get("SLURM_JOB_NODELIST", "").partition(",")[0],
        **{"NumNodes": str(task["nodes"]), "NumCPUs": str(task["cpus"])},
        "NumTasks": environment.get("SLURM_NTASKS", str(task["nodes"])),
        **({"MinMemoryNode": mem} if megabytes else {}),
        "CPUs/Task": environment.get("SLURM_CPUS_PER_TASK", "1"),
        **{"Command": task["script"], "WorkDir": task["cwd"], "StdErr": task["stderr"]},
        **{"StdIn": task["stdin"], "StdOut": task["stdout"]},
        "ArrayJobId": environment.get("SLURM_ARRAY_JOB_ID", ids.own),
        "ArrayTaskId": environment.get("SLURM_ARRAY_TASK_ID", "N/A"),
    }


def _show_job(call: Call, ids: JobIds) -> int:
    facts = _facts(call, ids)
    del facts["TimeLeft"]
    of_array = [f"{name}={facts.pop(name)}" for name in ("ArrayJobId", "ArrayTaskId")]
    if "SLURM_ARRAY_TASK_ID" in call.environment:  # the allocation's record has no such fields
        facts["JobId"] = " ".join([ids.own, *of_array])
    if ids.allocation:
        code, text = call.output_of(_translated(call, ids))
        fields = re.compile(rf"(?<!\S)({'|'.join(facts)})=.*?(?= \S+=|\s*$)", re.MULTILINE)
        sys.stdout.write(fields.sub(lambda found: f"{found[1]}={facts[found[1]]}", text))
        return code
    separator = " " if {"-o", "--oneliner"} & set(call.arguments) else "\n   "
    print(separator.join(f"{name}={value}" for name, value in facts.items()))
    return 0


def _query(call: Call, ids: JobIds) -> int:
    """Asks Slurm about the allocation in the task's place."""
    arguments = _translated(call, ids)
    if not ids.is_of_script or arguments == call.arguments:
        call.become()
    if not ids.allocation:
        raise Failure("the task is not in a Slurm allocation. Ask `pq tasks $PQ_JOB_ID` instead.")
    if call.name == "squeue" and any(re.match(r"-[alrsv]*h|--noh", word) for word in arguments):
        arguments = _with_own_fields(arguments, _facts(call, ids))
    code, text = call.output_of(arguments)
    sys.stdout.write(
        re.sub(rf"(?m)(^ *|JobId=|StepId=){ids.allocation}(?![\w:-])", rf"\g<1>{ids.own}", text)
    )
    return code


def _translated(call: Call, ids: JobIds) -> list[str]:
    own = _own_id(call.environment, ids)
    return [own.sub(ids.allocation, word) for word in call.arguments]


def _with_own_fields(arguments: list[str], facts: Mapping[str, str]) -> list[str]:
    """Puts the task's values into squeue's --format, where scripts ask how much time is left."""
    names = {"i": "JobId", "A": "JobId", "j": "JobName", "L": "TimeLeft", "l": "TimeLimit"}
    names |= {"M": "RunTime", "S": "StartTime", "e": "EndTime", "N": "NodeList", "D": "NumNodes"}
    names |= {"C": "NumCPUs", "o": "Command", "Z": "WorkDir", "F": "ArrayJobId", "K": "ArrayTaskId"}
    names |= {"m": "MinMemoryNode"} if "MinMemoryNode" in facts else {}

    def replace(found: re.Match[str]) -> str:
        if found[3] not in names or "%" in (value := facts[names[found[3]]]):
            return found[0]
        value = re.sub(r"^00:0?|^0(?=\d:)", "", value) if found[3] in "LlM" else value
        return (str.rjust if found[1] else str.ljust)(value, int(found[2] or 0))

    return [re.sub(r"%(\.?)(\d*)([a-zA-Z])", replace, word) for word in arguments]


def _broadcast(call: Call) -> int:
    """sbcast would copy to all of the allocation's nodes, so a step of the task's does it."""
    files = [word for word in call.arguments if not word.startswith("-")][-2:]
    if len(files) < 2:
        raise Failure("give a file and where to put it.")
    source, destination = files
    count = call.environment.get("SLURM_JOB_NUM_NODES", "1")
    copy = 'cat >"$0.$SLURM_NODEID" && chmod "$1" "$0.$SLURM_NODEID" && mv "$0.$SLURM_NODEID" "$0"'
    is_forced = any(re.fullmatch(r"-[fpv]*f\w*|--fo\w*", word) for word in call.arguments)
    if not (is_forced or "SBCAST_FORCE" in call.environment) and os.path.lexists(destination):
        raise Failure(f"{destination} exists. To replace it, give --force.")
    try:
        mode = f"{os.stat(source).st_mode & 0o777:o}"
        os.dup2(os.open(source, os.O_RDONLY), 0)
    except OSError as error:
        raise Failure(f"cannot read {source}: {error.strerror}.") from None
    step = ["--overlap", "-N", count, "-n", count, "-c", "1", "--input=all", "--mpi=none"]
    call.become([*step, "/bin/sh", "-c", copy, destination, mode], f"{PROGRAMS}/srun")


def _count_cpus(call: Call, ids: JobIds) -> NoReturn:
    """nproc obeys OMP_NUM_THREADS, which pq sets to one rank's CPUs and sbatch does not set."""
    environment = without_pq_s(call.environment) if ids.is_of_script else call.environment
    if "OMP_NUM_THREADS" not in environment and "SLURM_CPUS_ON_NODE" in environment:
        environment.setdefault("OMP_THREAD_LIMIT", environment["SLURM_CPUS_ON_NODE"])
    call._replace(environment=environment).become()


def _sbatch(call: Call, ids: JobIds) -> int:
    """Refuses a job that is to wait for this task, which Slurm might start at once."""
    from pilot.directives.slurm.options import FLAGS, name_of  # late, as these import much
    from pilot.worker.wrappers.submit_options import read_submit

    script, options = read_submit("slurm", call.arguments, name_of, FLAGS)
    values = {option.name: option.value for option in options}
    own, parents = _own_id(call.environment, ids), values.get("dependency", "")
    name = values.get("job-name", os.path.basename(script or "sbatch"))
    is_namesake = name == call.environment.get("SLURM_JOB_NAME")
    names_it = own.search(parents) or _names_its_array(call, own, [parents])
    if names_it or (is_namesake and "singleton" in parents):
        raise Failure("a Slurm job cannot wait for a task. Use `pq submit --after $PQ_JOB_ID`.")
    call.outside_the_task().become(program=call.real())


def _date(when: float | None) -> str:
    return "Unknown" if when is None else time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(when))
