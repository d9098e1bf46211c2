"""Reads a stand-in's command line. What it does not know is an error, and is never skipped."""

import os
import pwd
import sys
from collections.abc import Mapping

from pilot.hardware.account import user_name
from pilot.model.errors import Refused
from pilot.model.slurm_ids import SLURM_VERSION
from pilot.worker.wrappers.calling import Call

_OF_ALL = "help usage V:version"


class Misuse(Refused):
    """An error for which Slurm's command has an exit code of its own."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Finished(Exception):
    """The command has printed its help or its version."""


class Arguments:
    def __init__(self, options: dict[str, list[str]], words: list[str]) -> None:
        self.options = options  # by long name, each with the values that count
        self.words = words

    def __contains__(self, name: object) -> bool:
        return name in self.options

    def last(self, name: str) -> str | None:
        return self.options[name][-1] if name in self.options else None

    def items(self, name: str) -> list[str]:
        """Those of its comma-separated lists."""
        return [item for value in self.options.get(name, ()) for item in value.split(",") if item]

    def empty(self, *names: str) -> list[str]:
        """Those that were given without an item, as from an unset variable."""
        return [name for name in names if name in self and not self.items(name)]


def read(
    call: Call, known: str, variables: Mapping[str, str] | None = None, adds_up: bool = False
) -> Arguments:
    """`known` has a word for each option, such as `u:user=` or `me`. Aliases follow a `|`.

    `variables` name the options that they give a default for. Of a repeated option only the last
    value counts, unless the command `adds_up` its lists.
    """
    import getopt  # sbatch does without it, and is called in loops

    short, long, names = "", [], dict[str, str]()
    for word in f"{known} {_OF_ALL}".split():
        letter, _, rest = word.rpartition(":")
        spellings, equals = rest.rstrip("=").split("|"), "=" * rest.endswith("=")
        short += letter + ":" * bool(letter and equals)
        long += [each + equals for each in spellings]
        names |= dict.fromkeys((f"-{letter}", *(f"--{each}" for each in spellings)), spellings[0])
    try:
        pairs, words = getopt.gnu_getopt(call.arguments, short, long)
    except getopt.GetoptError as error:
        message = error.msg.replace("not recognized", f"is not supported by pq's {call.name}")
        raise Refused(f"{message}. See `{call.name} --help`.") from None
    options: dict[str, list[str]] = {}
    for spelling, value in pairs:
        earlier = options.get(names[spelling], []) if adds_up else []
        options[names[spelling]] = [*earlier, value]
    answer_questions(call.name, options, ", ".join(each for each in names if each != "-"))
    for variable, name in (variables or {}).items():
        if (value := os.environ.get(variable, "")) and value.lower() not in ("false", "f"):
            options.setdefault(name, [value])
    return Arguments(options, words)


def answer_questions(command: str, given: Mapping[str, object], options: str) -> None:
    """Ends the command if it was asked for its version or for help."""
    if "version" in given:
        print(f"slurm {SLURM_VERSION}")
    elif "help" in given or "usage" in given:
        import textwrap

        print(f"This is pq's stand-in for {command}; see `pq as-slurm --help`. It takes:\n")
        print(textwrap.fill(options, 100, break_on_hyphens=False))
    else:
        return
    raise Finished


def refuse_words(arguments: Arguments) -> None:
    if arguments.words:
        raise Refused(f"Unrecognized option: {arguments.words[0]}")


def includes_me(users: list[str]) -> bool:
    """Whether a filter by user lets pq's jobs through, which are all the caller's."""
    ids = []
    for user in users:
        try:
            is_me = user == user_name()
            ids.append(os.getuid() if is_me else int(user) if user.isdecimal() else _id_of(user))
        except KeyError:
            raise Refused(f"Invalid user: {user}") from None
    return not users or os.getuid() in ids


def _id_of(user: str) -> int:
    return pwd.getpwnam(user).pw_uid


def complain(command: str, text: str) -> None:
    print(f"{command}: {text}", file=sys.stderr)
