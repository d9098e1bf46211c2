"""The submission for a command line, whose program may be a script with directives."""

import os
from typing import TYPE_CHECKING, Any

from pilot.client import own_input
from pilot.client.environment import capture_some
from pilot.client.script import has_header, launcher, read_script, script_of_interpreter, start_of
from pilot.client.submission import Caller, Submission, first_folder
from pilot.directives import may_have_directives
from pilot.hardware.limits import RESOURCES
from pilot.model import limits, placeholders
from pilot.model import options as model
from pilot.model.errors import Refused
from pilot.model.job import JobSpec, Template
from pilot.model.script import Script
from pilot.model.units import format_size

if TYPE_CHECKING:
    from pilot.directives.header import Sbatch
    from pilot.directives.merge import Merged

_FROM_INPUT = "(stdin)"  # the program, if the script came from one of pq's own descriptors


def submission_for(
    caller: Caller,
    words: tuple[str, ...],
    options: dict[str, Any],
    whole: Submission | None = None,
    sbatch: "Sbatch | None" = None,
) -> tuple[Submission, list[str]]:
    """The submission, and notes for the user. `whole` is a larger one that it will join."""
    submission = whole.new_part() if whole else Submission(caller)
    is_piped = not words or own_input.is_own(words[0])
    if sbatch:
        path, data = sbatch.path, sbatch.body
    elif is_piped:
        data = _piped_script(submission.own_input, words, options)
        words, path = (_FROM_INPUT, *words[1:]), ""
    else:
        path, data = read_script(words[0], options.get("cwd", ""))
    header: Merged | None = None
    if sbatch or may_have_directives(data):
        from pilot.directives.merge import merged

        if not is_piped:
            launcher(words[0], options.get("cwd", ""))  # refuses a script that cannot start at all
        header = merged(words[0], data, options, caller.starting_api, caller.folder, sbatch)
        options = header.options
    spec = submission.add(words, options)
    template, notes = submission.templates[spec.template], [] if sbatch else model.hints(spec)
    if (model.read_option("begin", options.get("begin")) or 0) < 0:
        notes.append(f"The time to begin, {options['begin']}, has passed, so it delays nothing.")
    if is_piped or (header and header.dialect):
        if len(data) > limits.SCRIPT_BYTES:
            most = format_size(limits.SCRIPT_BYTES)
            raise Refused(f"{words[0]} is over the limit of {most} for a batch script.")
        start = len(spec.command) - len(words) + 1
        script = Script(_as_seen_from(template.cwd, path, spec.command[start - 1]), data, start)
        template = template._replace(script=script)
    if header:
        notes[:0] = header.notes
        template = _with_needs(template, header, caller.folder.path, options)
        submission.specs[0] = spec._replace(singleton=bool(header.needs and header.needs.singleton))
    if template.placeholders and not (is_piped or data):
        _refuse_own_headers(words[0], template.cwd, spec)
    notes += _unread_header_notes(words, options.get("cwd", ""))
    notes += filter(None, [None if sbatch else submission.unread_input_note(words)])
    if template.script:  # its body and its variables are known only now
        template = template._replace(scratch_used=submission.scratch.unset(template, words, ""))
    submission.templates[spec.template] = template
    return submission, notes


def _piped_script(
    source: own_input.OwnInput, words: tuple[str, ...], options: model.Options
) -> bytes:
    """From the descriptor that the command names. With no command, from standard input if free."""
    data = b""
    if words or not (os.isatty(0) or any(map(own_input.is_standard, options.values()))):
        data = source.read("the script", words[0] if words else own_input.STANDARD)
    if not data.strip():
        raise Refused("There is no command. Put one last, as in `pq submit -- hostname`.")
    start_of("The script", "", data, executable=False)
    return data


def _as_seen_from(cwd: str, path: str, short: str) -> str:
    """`short` if a task in `cwd` reaches the file at `path` by it, else `path`."""
    return short if path and os.path.normpath(os.path.join(cwd, short)) == path else path


def _with_needs(
    template: Template, header: "Merged", folder: str, options: model.Options
) -> Template:
    needs, script = header.needs, template.script
    if needs is None or script is None:
        return template
    script = script._replace(
        shell=needs.shell or script.shell,
        spread=header.layout.spread,
        variables=tuple(sorted(needs.variables.items())),
        signal_to=needs.signal_to,
        open_mode=needs.open_mode,
    )
    template = header.layout.applied_to(template)._replace(dialect=header.dialect, script=script)
    if (needs.exports.names is not None or needs.exports.login) and not options.get("clean_env"):
        template = template._replace(environment=capture_some(folder, *needs.exports))
    if needs.limits is not None:
        kept = {RESOURCES.get(name) for name in needs.limits}
        template = template._replace(limits=tuple(one for one in template.limits if one[0] in kept))
    return template if needs.umask is None else template._replace(umask=needs.umask)


def _refuse_own_headers(program: str, cwd: str, spec: JobSpec) -> None:
    given = {"array": spec.array} if spec.array else {"each_line": spec.entries}
    if placeholders.PATTERN.search(cwd) and has_header(program, first_folder(cwd, given)):
        raise Refused(
            f"Each task's folder has a {program} with directives of its own, and a job has only "
            "one set. Submit them one by one, or run them with `bash` and give the options to pq."
        )


def _unread_header_notes(words: tuple[str, ...], cwd: str) -> list[str]:
    script = script_of_interpreter(words)
    if script is None or not has_header(script, cwd):
        return []
    return [
        f"The directives in {script} are not read, since the command is {words[0]}. "
        f"For them to count, leave {words[0]} out."
    ]
