"""What sbatch answered, among the banners and remarks that a site's filters and wrappers add."""

import re
from collections.abc import Collection, Sequence

from autoalloc.backends.base import Accepted, Rejected, Submission, Unknown
from autoalloc.backends.host import Completed


def _any_case(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_TIMED_OUT = 124  # the exit code of a wrapper that runs sbatch under `timeout`
_COLOR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_PREFIX = re.compile(r"^(\w+: )?(error: )?(lua: )?")
# The line in which sbatch gives the controller's answer. --test-only has the second form.
_VERDICT = re.compile(r"(?:Batch job submission failed|allocation failure): (.*)")
_LIMIT_CODE = re.compile(r"(Assoc|QOS|Max)[A-Z][A-Za-z]+")
# What a filter returns when its own words are all the explanation.
_VAGUE = _any_case(r"Un(specified|known) error|Access/permission denied|operation not supported")
_POLICY = "violates accounting/QOS policy"
_PLUGIN_FAILED = _any_case(r"cli_filter plugin terminated|plugin.* failed|^Try .*--help")

# Errors after which the request may still have reached the controller.
_UNANSWERED = _any_case(
    r"timed out|Zero Bytes|Unexpected (missing socket|message)|Connection (reset|forced closed)"
    r"|(send|receive|shutdown) failure|message length|zero length message|send entire message"
)
_AT_CAP = _any_case(
    r"too many (\w+ ){0,2}(jobs|submissions)|\balready (have|has)\b.*\bjobs?\b|MaxSubmit"
    r"|\b(have|has) \d+ (\w+ )?jobs\b|\bnumber of (\w+ )?jobs\b.*(reached|exceed)"
    r"|\b(max(imum)?|limit) (number |count )?(of |on )?(\d+ )?"
    r"((queued|pending|running|submitted|active|concurrent|simultaneous) )?jobs\b"
    r"|\b(job|submit|submission)s?[ _-](count[ _-])?(limit|quota|cap)\b.*(reached|exceeded)"
    r"|(reached|exceed\w*) (\w+ ){0,3}(job|submit|submission)s?[ _-](count[ _-])?(limit|quota|cap)"
    r"|\b(at most|more than|only) (\d+|one) (\w+ )?jobs?\b|max\w* jobs per user"
)
# Words about the size of one job, which would read like a limit on the number of jobs.
_OF_ONE_JOB = _any_case(
    r"\bper[ -]job\b|\b(\d+|one) (node|core|task|hour) jobs\b"
    r"|\b(nodes|cores|tasks|[cg]pus|(time|memory|size) limit) (of|on|for|in) jobs?\b"
)
_TEMPORARY = _any_case(
    r"Unable to contact|connect(ion)? (failure|refused)|temporar(il)?y (un|dis|clos)|standby mode"
    r"|(try again|retry|resubmit) (later|in \d|shortly|momentarily)|Rate limit"
    r"|authentication error|munge|configuration source|I/O error|MaxJobCount|shutting down"
    r"|partition not available|node not available|nodes are busy|Partition in DOWN"
    r"|submissions? (is |are )?(\w+ly )?(disabled|suspended|paused)|presently disabled"
    r"|(for|during|under|due to) (\w+ )?maintenance|not usable now|usage threshold"
    r"|Licenses currently unavailable|create job record|connect to (database|authentication)"
    r"|authentication credential|Slurm internal error"
)
_COMPLAINT = _any_case(
    r"\b(error|fatal|fail(ed|ure)|refused|rejected|denied|invalid|unrecognized|forbidden|exceed\w*"
    r"|expired|insufficient|missing|cannot|unable|unsupported|disallowed"
    r"|not (\w+ )?(allowed|supported|permitted|accepted|found|valid|enough))\b"
)
_ERROR = _any_case(r"\b(error|fatal)\s*:")
_ANY_SIGN = _any_case(
    "|".join(each.pattern for each in (_COMPLAINT, _AT_CAP, _TEMPORARY, _UNANSWERED))
    + r"|\b(must|required?s?|specify|do not|don't)\b"
)
_RULE = re.compile(r"[-=*#~_+ ]{4,}")
_PASSED_CHECK = _any_case(r"\.{3} *\[?(ok|passed|done)\]?$")
_NOTICE = _any_case(r"\W*(reminder|note|notice|tip|hint|info|news|motd|warning|welcome)\b")
# These only add to a complaint on an earlier line.
_AFTERWORD = _any_case(r"\bwait (for|until)\b|^(please )?(contact|see|if you)\b|job not submitted")
_ADVICE = _any_case(r"--\w|\b(please|use|wait)\b")
_OF_ANY_ERROR = {
    "invalid",
    "specified",
    "specification",
    "requested",
    "available",
    "error",
    "authentication",
}


def read_submission(done: Completed, omissible: Collection[str] = ()) -> Submission:
    """`omissible` has the options of pq's own in the command that `omit` could leave out."""
    lines = _lines(done)
    verdict = _verdict(lines)
    said = re.findall(r"(?m)^(?:sbatch: )?Submitted batch job (\d+)\b", "\n".join(lines))
    bare = re.findall(r"(?m)^[ \t]*(\d+)(?:;\S+)?\s*$", _COLOR.sub("", done.stdout))
    ids = set(said or (bare if verdict is None else ()))
    if done.code == 0 and len(ids) == 1:
        return Accepted(ids.pop())
    if done.code == 0 and (ids or verdict is None):  # the next listing finds it by its name
        return Unknown(f"sbatch printed no single job id: {last_words(done)}")
    was_cut_off = done.code < 0 or 128 < done.code < 255 or done.code == _TIMED_OUT
    if ids or was_cut_off:
        return Unknown(last_words(done))
    return read_refusal(done, omissible)


def read_refusal(done: Completed, omissible: Collection[str] = ()) -> Rejected | Unknown:
    kept, cause = _explanation(_lines(done))
    message = "\n".join(kept) or done.message
    if _LIMIT_CODE.fullmatch(cause):
        # At submission, only the limits on queued jobs count other jobs. All others mean that this
        # request is over the limit by itself.
        return Rejected(message, permanent="Submit" not in cause, at_cap="Submit" in cause)
    if _POLICY in cause:  # it does not say which limit
        return Rejected(message, permanent=False)
    if _UNANSWERED.search(cause):
        is_answered = _VAGUE.search(kept[-1])  # it was the filter that timed out
        return Rejected(message, permanent=False) if is_answered else Unknown(message)
    if _AT_CAP.search(_OF_ONE_JOB.sub("...", cause)):
        return Rejected(message, permanent=False, at_cap=True)
    if _TEMPORARY.search(cause):
        return Rejected(message, permanent=False)
    if named := [name for name in omissible if _names_option(message, name)]:
        options = " and ".join(f"--{name}" for name in named)
        message += (
            f"\nIf the site forbids {options}, add `omit: [{', '.join(named)}]` to the queue."
        )
    return Rejected(message, permanent=True)


def last_words(done: Completed) -> str:
    """Why one of Slurm's commands failed, without the site's banner."""
    return "\n".join(_explanation(_lines(done))[0]) or done.message


def _lines(done: Completed) -> list[str]:
    return [line.strip() for line in _COLOR.sub("", f"{done.stdout}\n{done.stderr}").splitlines()]


def _words(line: str) -> str:
    """A line without what Slurm puts before each one, even those of a banner."""
    return _PREFIX.sub("", line) if re.match(r"s[a-z]+: ", line) else line


def _verdict(lines: Sequence[str]) -> re.Match[str] | None:
    return next(filter(None, map(_VERDICT.search, reversed(lines))), None)


def _explanation(lines: Sequence[str]) -> tuple[list[str], str]:
    """The lines that matter, and the words by which to judge the error."""
    verdict = _verdict(lines)
    plain, notices = _sorted_out(lines)
    own = _complaint(plain, _ERROR) or _complaint(plain, _ANY_SIGN) or _complaint(notices, _ERROR)
    is_policy = verdict and _POLICY in verdict[1]
    if not (own or is_policy):
        own = plain[-1:] or _complaint(notices, _ANY_SIGN) or notices[-1:]
    if verdict is None:
        return own, _words(own[0]) if own else ""
    if is_policy and (codes := [line for line in plain if _LIMIT_CODE.fullmatch(_words(line))]):
        own = codes[-1:]
    if is_policy or _VAGUE.search(verdict[1]):
        return [*own, verdict.string], _words(own[0]) if own else verdict[1]
    topics = set(re.findall(r"qos|gres|[a-z]{4,}", verdict[1].lower())) - _OF_ANY_ERROR
    related = [
        line
        for line in plain
        if _COMPLAINT.search(_words(line)) or topics & set(re.split(r"\W", _words(line).lower()))
    ]
    return [*related[-3:], verdict.string], verdict[1]


def _sorted_out(lines: Sequence[str]) -> tuple[list[str], list[str]]:
    """The site's plain lines, and those that are labelled as notices or stand between rules."""
    rules = [place for place, line in enumerate(lines) if _RULE.fullmatch(_words(line))]
    framed = {n for pair in zip(rules[::2], rules[1::2], strict=False) for n in range(*pair)}
    plain: list[str] = []
    notices: list[str] = []
    for place, line in enumerate(lines):
        words = _words(line)
        is_noise = _PLUGIN_FAILED.search(words) or _PASSED_CHECK.search(words)
        if re.search(r"\w", words) and not (_VERDICT.search(line) or is_noise):
            (notices if place in framed or _NOTICE.match(words) else plain).append(line)
    return plain, notices


def _complaint(lines: Sequence[str], sign: re.Pattern[str]) -> list[str]:
    """The last line with that sign, since banners mostly come first, and any advice after it."""
    for place in reversed(range(len(lines))):
        words = _words(lines[place])
        if sign.search(words) and not (place and _AFTERWORD.search(words)):
            return [lines[place], *filter(_ADVICE.search, lines[place + 1 : place + 3])]
    return []


def _names_option(message: str, name: str) -> bool:
    hyphens = "(--)?" if name in ("gres", "exclusive") or "-" in name else "--"
    return bool(re.search(rf"(?i)(?<![\w-]){hyphens}{name}(?![\w-])", message))
