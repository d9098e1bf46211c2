"""One set of options from a script and the command line."""

import importlib
import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pilot.directives import BATCH_MARKS, PQ_MARK
from pilot.directives.header import Header, Sbatch, read_header
from pilot.directives.needs import NO_MAIL, Extra, Layout, Needs
from pilot.directives.own import read_own
from pilot.model import values
from pilot.model.errors import Refused
from pilot.model.options import ARRAY_OPTIONS, PARENT_OPTIONS, REPEATABLE, read_option, spelled
from pilot.model.text import decode_text
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import Api


class Merged(NamedTuple):
    options: dict[str, Any]
    notes: list[str]
    dialect: str | None = None  # the batch system whose directives were read
    needs: Needs | None = None  # with a dialect: what the script asks beyond `options`
    layout: Layout = Layout({})


def merged(
    script: str,
    data: bytes,
    typed: Mapping[str, Any],
    server: Api,
    folder: Folder,
    sbatch: Sbatch | None = None,
) -> Merged:
    """The options of a script's directives, together with those `typed` on the command line.

    The command line wins over `#PQ` lines, and both over a batch system's. Only for the latter is
    the server asked about its queues.
    """
    header = read_header(script, decode_text(data))
    if sbatch and header.dialect == "pbs" and all(o.name != "ignore-pbs" for o in sbatch.options):
        raise Refused(f"{script} has #PBS lines. Use `pq submit`, or give --ignore-pbs.")
    header.sbatch = sbatch
    overrides = laid_over(read_own(header), typed)
    dialect = header.dialect
    if dialect is None:
        return Merged(overrides, header.notes())
    from pilot.directives.partitions import Partitions
    from pilot.directives.site import placed

    _check_overrides(script, overrides, BATCH_MARKS[dialect])
    needs: Needs = importlib.import_module(f"pilot.directives.{dialect}").read_needs(
        header, overrides
    )
    for line, mark, text in header.directives:
        if mark not in (PQ_MARK, BATCH_MARKS[dialect]):
            header.ignore(line, f"{mark} {text}", f"the {BATCH_MARKS[dialect]} lines count instead")
    if needs.parents and sbatch:
        _find_parents(needs, server)
    elif needs.parents:
        _check_parents(header, needs, dialect, server)
    counters = _use_server_settings(header, needs, overrides, server)
    layout = placed(header, needs, overrides, server, Partitions(folder), counters)
    options = needs.options | layout.options
    options["env"] = (f"{needs.submit_folder}={os.getcwd()}", *options.get("env", ()))
    if any(keyword in overrides for keyword in ARRAY_OPTIONS) and not needs.singleton:
        options.pop("max_parallel", None)  # it belonged to the array that is overridden
    options = {keyword: value for keyword, value in options.items() if value is not None}
    return Merged(laid_over(options, overrides), header.notes(), dialect, needs, layout)


def _check_overrides(script: str, overrides: Mapping[str, Any], mark: str) -> None:
    read_option("gpus", overrides.get("gpus"))  # the readers compute with it
    for way in read_option("alternatives", overrides.get("alternatives")) or ():
        if fixed := way.keys() & {"nodes", "cpus", "gpus"}:
            raise Refused(
                f"--or cannot change {min(fixed)} for {script}: a script with {mark} lines has one "
                "layout of ranks, which its variables describe. Write those lines as #PQ lines."
            )


def _use_server_settings(
    header: Header, needs: Needs, overrides: Mapping[str, Any], server: Api
) -> Collection[str]:
    """Turns licences and mail into options, where the server has those. Returns its counters."""
    if not (needs.mail or "resources" in overrides or any(e.licences for e in needs.extras)):
        return ()
    try:
        settings = server.settings()
    except Refused as error:
        if "'settings'" not in str(error):  # as an older server names what it lacks
            raise
        settings = {"resources": {}, "notifies": False, "default_queue": None}
    counters = settings["resources"]
    left = [_uncounted(header, extra, needs, counters) for extra in needs.extras]
    needs.extras = [extra for extra in left if extra]
    if mail := needs.mail:
        if not settings["notifies"]:
            header.ignore(mail.line, mail.typed, f"{NO_MAIL}, and there is no `server: notify`")
        elif mail.others:
            what = f"{', '.join(mail.others)} in {mail.typed}"
            header.ignore(mail.line, what, "pq tells only of a job's end")
        if settings["notifies"] and mail.at_the_end:
            needs.options["notify"] = True
    return counters


def _uncounted(
    header: Header, extra: Extra, needs: Needs, counters: Collection[str]
) -> Extra | None:
    """Adds the licences that the server counts to `needs`. An allocation must bring the rest."""
    rest, amounts = [], Counter[str]()
    for licence in extra.licences:
        if name := next((name for name in licence.names if name in counters), None):
            with header.at(extra.line):
                amounts[name] += values.count(licence.number)
        else:
            rest.append(licence.typed)
    if not amounts:
        return extra
    pairs = (f"{name}={number}" for name, number in amounts.items())
    needs.options["resources"] = (*needs.options.get("resources", ()), *pairs)
    text = ",".join(rest)
    return extra._replace(typed=f"the licence {text}", wanted=frozenset([text])) if rest else None


def _find_parents(needs: Needs, server: Api) -> None:
    """Puts pq's own ids in place of those that the stand-ins have printed."""
    from pilot.model.ranges import TaskIds
    from pilot.model.slurm_ids import SlurmIds
    from pilot.protocol.as_slurm import Choice, scripts

    def own(given: str) -> str:
        number, _, index = given.partition(".")
        choice = Choice(((int(number[:18]), int(index[:18]) if index else None),), (), 0.0)
        for found in scripts(server, choice):
            if found.array and (index or int(number) != SlurmIds(found.serial, found.count).of_job):
                return f"{found.job}.{TaskIds(found.array).at(found.tasks[0].position)}"
            return str(found.job)
        raise Refused(f"Job dependency problem: pq has no job {given.replace('.', '_')}.")

    for keyword in needs.options.keys() & set(PARENT_OPTIONS):
        needs.options[keyword] = tuple(map(own, needs.options[keyword]))


def _check_parents(header: Header, needs: Needs, dialect: str, server: Api) -> None:
    """Refuses a dependency's ids if any of them could be a job of the batch system's too."""
    import shutil

    from autoalloc.backends.registry import BATCH_SYSTEMS
    from autoalloc.backends.survey import users_jobs

    assert needs.parents
    command = BATCH_SYSTEMS[dialect].installation.submit_command
    queues = [each for each in server.recipes() if each.get("backend") == dialect]
    if not (shutil.which(command) or queues):
        return
    given = [
        (keyword, each) for keyword in PARENT_OPTIONS for each in needs.options.get(keyword, ())
    ]
    ours = " ".join(f"{spelled(keyword)} {each}" for keyword, each in given)
    theirs = None if any(each["is_remote"] for each in queues) else users_jobs(dialect)
    alike = {each.partition(".")[0].lstrip("0") for _, each in given} & (theirs or set())
    if alike:  # nobody means a job that pq has submitted
        alike -= {a["batch_id"] for queue in server.queues(True) for a in queue["allocations"]}
    if theirs is None or alike:
        with header.at(needs.parents.line):
            raise Refused(
                f"{needs.parents.typed} could name jobs of pq's or of {command}'s, and pq can wait "
                f"only for its own. If they are pq's, submit with `{ours}`."
            )
    header.remarks.append(f"{needs.parents.typed} is taken to name pq's jobs, as with `{ours}`.")


def laid_over(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of options, where `stronger` wins. Repeatable ones add up, `stronger` last."""
    replaces_array = any(keyword in stronger for keyword in ARRAY_OPTIONS)
    options = {k: v for k, v in weaker.items() if not (replaces_array and k in ARRAY_OPTIONS)}
    for keyword, value in stronger.items():
        options[keyword] = (*options.get(keyword, ()), *value) if keyword in REPEATABLE else value
    return options
