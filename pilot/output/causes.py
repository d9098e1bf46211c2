"""Finds the line that says why a task failed, in the end of its output.

That is seldom the last line: launchers, runtimes and shells add their own after it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LONGEST_LINE = 300
_LINES_READ = 1000
_LINES_EXAMINED = 200  # of those that remain without boilerplate and stacks
_GAP = re.compile(r"\[at least (\d{1,9}) lines left out\]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What Open MPI, PyTorch and `srun --label` put before each rank's lines.
_RANK = re.compile(r"\[[\w.-]+(?::\d+)+\] |\[rank\d+\]: ?|\[\d+,\d+\]<std\w+>: ?| *\d+: ")
_RULE = re.compile(r"-{60,}")
# Open MPI sets its notices between rules. These only say that some rank has failed.
_EMPTY_NOTICE = re.compile(
    r"Primary job +terminated|MPI_ABORT was invoked|\S+ detected that one or more processes"
    r"|\S+ has exited due to process rank"
)
# MPICH's launcher prints its call stack when a peer goes away. Of its HYDU functions, only those
# that move data belong here: the others say why a rank could not start.
_BOILERPLATE = re.compile(
    r"""[-=*%\#~_ ]*$
    | =\ {3}(BAD\ TERMINATION|PID\ |RANK\ |EXIT\ CODE|CLEANING\ UP|YOU\ CAN\ IGNORE)
    | This\ typically\ refers\ to | Please\ see\ the\ FAQ
    | (Abort\(\d+\).*)?application\ called\ MPI_Abort
    | \d+\ (more\ process(es)?\ ha\w+\ sent\ help|total\ process) | Set\ MCA\ parameter
    | \*\*\*\ +(Process\ received|End\ of\ error|reported\ by|on\ comm|MPI_ERRORS_ARE|and\ potent)
    | srun:\ (error:\ .*:\ (Exited\ with\ exit\ code|Terminated|Killed)|Terminating
        |Job\ step\ aborted|Force\ Terminated|First\ task\ exited|launch/slurm
        |StepId=.*(exited|running))
    | (slurmstepd\S*:\ |\[[\dT:.-]+\]\ ?)error:\ +(\*\*\*\ STEP\ .*CANCELLED|mpi/pmix)
    | \[(proxy|mpiexec)\S*\]\ (HYD[a-zT]*_|main\ |\w+_cb\ |fn_|send_cmd_|cmd_response
        |(handle|check)_pmi_|HYDU_sock_(write|read|forward_stdio))
    | forrtl:\ error\ \(78\) | Execution\ halted""",
    re.VERBOSE,
)
_FRAME = re.compile(
    r"""\s*(\#\d+\ +0x | \[\ ?\d+\]\ \S*[(\[] | \d+\ +\S+\(\S*\)\ \[0x | at\ \S+[:(]
    | Traceback\ \(most | (Error\ termination\.\ |====\ )?[Bb]acktrace | \S+\ +[0-9A-F]{16}\ )""",
    re.VERBOSE,
)
# What the other ranks say when one has died.
_AFTERMATH = re.compile(
    r"btl_tcp.*(reset by peer|Broken pipe)|PMIX ERROR: (UNREACH|LOST)|^should not happen"
    r"|Open MPI (failed to TCP|job may)|^  (PID|Message|Error): {2,}|^  Local host: "
)

# A line's weight. It loses `_FADING` for each line after it, since the task went on.
_ERROR, _SIGNAL, _COMPLAINT, _ECHO, _LAST_LINE, _WARNING = 4.0, 3.0, 2.5, 2.0, 0.0, -1.0
_FADING = 0.02
_WEIGHTS = [
    (weight, re.compile(pattern, re.VERBOSE))
    for weight, pattern in (
        (_WARNING, r"^\W*(?i:warning)\b | Warning: | \bWARN(ING)?\b | ^\ +warnings\.warn"),
        (_LAST_LINE, r"^\W*(?i:note|info|debug)\b | \bINFO\b"),
        # A program that passes on another's failure, or a rank that cannot reach a dead one.
        (
            _ECHO,
            r"""^g?make\S*:\ \*\*\* | CalledProcessError | ChildFailedError | distributed.elastic
            | ^\*\*\*\ An\ error\ occurred\ in | ^(ERROR\ )?STOP\ *\d*$ | ^terminate\ called
            | noticed\ that\ process\ rank | ^YOUR\ APPLICATION\ TERM | KILLED\ BY\ SIGNAL
            | ^srun:\ error:\ .*\ tasks?\ [\d,-]+: | ^ERROR\ conda
            | \ UCX\ +ERROR\  | Fatal\ error\ in\ \w+:\ Other\ MPI\ error""",
        ),
        (
            _ERROR,
            r"""\b(ERROR|FATAL|PANIC)\b(?!\ *=) | \w(Error|Exception)(:|$) | ^\W*(Error|Fatal)\b
            | (^ | [:\]]\  | (?i:fatal|runtime|syntax|internal|input|cuda|execvp)\ )
                (?i:error) (: | \ [io]n\ )
            | \bfatal: | Assertion\ .*failed | \bMPI_ERR_ | ^\s*what\(\): | ^STOP\ +\D | ^panic:
            | panicked\ at | forrtl:\ severe""",
        ),
        (
            _SIGNAL,
            r"""Segmentation\ fault | Bus\ error | Illegal\ instruction | Floating.point\ exception
            | ^Signal:\ | (received|Caught)\ signal | \d\ (Killed|Aborted)\b | ^(Killed|Aborted)""",
        ),
        (
            _COMPLAINT,
            r"""(?i)\b(cannot | can't | could\ not | unable\ to | failed | not\ found | no\ such
            | denied | invalid | out\ of\ memory | no\ space | exceeded | unbound\ variable)\b""",
        ),
    )
]
# Most lines hold none of these, and so need not be tried against each of the patterns above.
_CLUE = re.compile(
    "err|fa[tiu]|exception|stop|sig|not|n't|no s|abort|kill|panic|un[ab]|what|forrtl|termin|elastic"
    "|illegal|denied|invalid|memory|exceeded|warn"
)
_VARYING = re.compile(
    r"""(?<!\w)('[^']*'|["`][^"`']*["`'])|[^\s/]*/\S+|\b[\w-]+\.[a-z]\w*|\w*\d\w*"""
)


class Cause(NamedTuple):
    line: str
    stream: int  # its place among the texts that were given
    is_error: bool  # it reads like one; otherwise it is only the last line


class _Found(NamedTuple):
    weight: float
    place: int
    text: str


def own_lines(text: str) -> list[str]:
    """The lines, less those in which a launcher only says that something has failed."""
    lines, kept, is_skipping = _COLOUR.sub("", text).splitlines()[-_LINES_READ:], [], False
    for before, line in zip(["", *lines], lines, strict=False):
        if _RULE.fullmatch(line):
            is_skipping = False
        elif _EMPTY_NOTICE.match(line):
            is_skipping = bool(_RULE.fullmatch(before))
        elif is_skipping and _weight(shortened(line)) < _ERROR:  # a rank may write in between
            continue
        elif not _BOILERPLATE.match(_without_rank(line)):
            kept.append(line)
    return kept


def find_cause(stdout: str, stderr: str) -> Cause | None:
    """Stderr wins between lines of equal weight."""
    best = [
        (found.weight, stream, found.text)
        for stream, text in enumerate((stdout, stderr))
        if text and (found := _weightiest(own_lines(text)))
    ]
    if not best:
        return None
    weight, stream, line = max(best)
    return Cause(shortened(line), stream, weight > _LAST_LINE)


def abridged(text: str, size: int) -> str:
    """About `size` characters: the end of the text, after any earlier line that matters."""
    if len(text) <= size:
        return text
    lines = [shortened(line) for line in own_lines(text)]
    first, left = len(lines), size
    while first and (left := left - len(lines[first - 1]) - 1) >= 0:
        first -= 1
    found = _weightiest(lines)
    if found and found.place - 3 < first:  # the lines before it may show that it ends a traceback
        around = lines[max(found.place - 3, 0) : min(found.place + 2, first)]
        between = lines[found.place + 2 : first]
        gap = [f"[at least {len(list(_candidates(between)))} lines left out]"] if between else []
        return "\n".join([*around, *gap, *lines[first:]])
    return "\n".join(lines[first:])


def blurred(line: str, entry: str = "") -> str:
    """The line without what differs from task to task: numbers, names, paths and the entry."""
    line = shortened(line)
    if entry:
        line = re.sub(rf"(?<!\w){re.escape(entry[:_LONGEST_LINE])}(?!\w)", "0", line)
    return re.sub(r"[-+]?#(?:\W{0,2}#)*", "#", " ".join(_VARYING.sub("#", line).split()))


def shortened(line: str) -> str:
    half = _LONGEST_LINE // 2 - 4
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} [...] {line[-half:]}"


def _without_rank(line: str) -> str:
    found = _RANK.match(line)
    return line[found.end() :] if found else line


def _weightiest(lines: Sequence[str]) -> _Found | None:
    best, later = None, -1
    for place, line, ends_traceback in _candidates(lines):
        if gap := _GAP.fullmatch(line):
            later += int(gap[1])
            continue
        later += 1
        if later >= _LINES_EXAMINED or (best and best.weight >= _ERROR - later * _FADING):
            break
        weight = _weight(line)
        weight = _ERROR if ends_traceback and weight != _ECHO else weight
        weight = max(weight - later * _FADING, min(weight, _LAST_LINE))
        if best is None or weight > best.weight:
            is_unfinished = weight > _LAST_LINE and line.endswith(":") and place + 1 < len(lines)
            rest = f" {_without_rank(lines[place + 1]).strip()}" if is_unfinished else ""
            best = _Found(weight, place, line.strip() + rest)
    return best


def _candidates(lines: Sequence[str]) -> Iterator[tuple[int, str, bool]]:
    """From the last on, those that are no part of a stack. True marks Python's exception."""
    found, in_stack = [], False
    for place, line in enumerate(shortened(_without_rank(each).rstrip()) for each in lines):
        if line.startswith('  File "'):
            in_stack = True
        elif in_stack and line.startswith(" "):
            continue
        elif not (_FRAME.match(line) or _AFTERMATH.search(line)):
            found.append((place, line, in_stack))
            in_stack = False
    return reversed(found)


def _weight(line: str) -> float:
    if _CLUE.search(line.lower()):
        for weight, pattern in _WEIGHTS:
            if pattern.search(line):
                return weight
    return _LAST_LINE
