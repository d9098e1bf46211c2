"""Reads a table of scripts, and puts what they leave behind into a form that can be compared.

A script starts at `=== ITS NAME`. Lines that start with `#:` are about it:

    #: eight             on nodes that claim eight CPUs and bind nothing, not on those with two
    #: before CODE       shell code for the submitter, before the submit
    #: after CODE        the same, after it
    #: arguments WORDS   the script's own
    #: options A | B     for the batch system's command line, and for pq's
    #: complains         the real system writes to its stderr; else neither side may
    #: refused TEXT      pq must refuse it, and say this
    #: differs TEXT      the results must differ, and the docs must say this
"""

import re
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.mpi import HARMLESS
from tests.support import REPOSITORY

FOLDER = Path(__file__).parent
_DEVICES = re.compile(r"(cpus|gpus)<(\w+):([\d,-]*)>")
# Slurm follows a signal with SIGCONT, and says this if the process has ended in between.
_GONE_ALREADY = re.compile(r".*failed signal 18 .*No such process\n")
_NOT_COMPARED = ("job.sh", "probe.sh", "err", "met")


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    notes: dict

    def write(self, folder, output_line):
        """`output_line` sends its output to the files `out` and `err`, unless it says otherwise."""
        shutil.copy(FOLDER / "probe.sh", folder)
        first, rest = "#!/bin/bash", self.text
        if rest.startswith("#!"):
            first, _, rest = rest.partition("\n")
        lines = rest.splitlines()
        header = next((n for n, line in enumerate(lines) if line[:1] != "#"), len(lines))
        if "bash" in first:
            lines.insert(header, '. "$SHARED/probe.sh"; W=$SHARED/probe.sh')
        (folder / "job.sh").write_text("\n".join([first, output_line, *lines, ""]))

    def submit_line(self, command, side):
        """Shell code that submits it. Its options are the batch system's for side 0, pq's for 1."""
        options = self.notes.get("options", "|").split("|")[side]
        submit = f"{command} {options} job.sh {self.notes.get('arguments', '')}"
        before, after = (self.notes.get(key, ":") for key in ("before", "after"))
        return f"export SHARED=$PWD; {before}; {submit} || exit; {after}"


def read_table(name):
    cases = []
    for block in re.split(r"^=== ", (FOLDER / name).read_text(), flags=re.MULTILINE)[1:]:
        title, *lines = block.strip().splitlines()
        notes = dict(line[3:].partition(" ")[::2] for line in lines if line.startswith("#: "))
        text = "\n".join(line for line in lines if not line.startswith("#: "))
        cases.append(Case(re.sub(r"\W+", "-", title), text, notes))
    assert len({case.name for case in cases}) == len(cases)
    return cases


def devices_in(text):
    """Each CPU and GPU that `where` has printed, as its kind, host and id."""
    return {(kind, host, n) for kind, host, ids in _DEVICES.findall(text) for n in _ids(ids)}


def results(folder, job, binds=True):
    """Each file's mode and lines, less what may differ: ids, names of nodes, and the lines' order.

    CPUs and GPUs are numbered anew on each node, from the lowest that the job was seen to use.
    """
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    texts = {path: path.read_text() for path in paths if path.name not in _NOT_COMPARED}
    everything = "\n".join([*texts.values(), *map(str, texts)])
    hosts, used = sorted(set(re.findall(r"\b[cg]n\d\b", everything))), devices_in(everything)

    def renumbered(found):
        kind, host, ids = found.groups()
        order = sorted(n for each, where, n in used if (each, where) == (kind, host))
        return f"{kind} {[order.index(n) for n in _ids(ids)]}" if binds or kind == "gpus" else ""

    def plain(text):
        text = _DEVICES.sub(renumbered, text.replace(str(folder), "FOLDER"))
        return re.sub(r"\b[cg]n\d\b", lambda found: f"node{hosts.index(found[0])}", text)

    return {
        re.sub(
            rf"id(0*){job}(?!\d)",
            lambda found: f"id{len(found[0]) if found[1] else ''}",
            plain(str(path.relative_to(folder))),
        ): (
            oct(stat.S_IMODE(path.stat().st_mode)),
            sorted(plain(text).splitlines()),
        )
        for path, text in texts.items()
    }


def check(case, folders, left, codes, tasks):
    """`folders` and what was `left` in them are the real system's and pq's. So are the last two."""
    expected, found = (codes, left[0]), (sorted(map(_ending, tasks), key=str), left[1])
    errors = ["".join(path.read_text() for path in folder.glob("err")) for folder in folders]
    errors[0] = _GONE_ALREADY.sub("", errors[0])
    assert "complains" in case.notes or not errors[0], "the script itself is at fault"
    assert any(lines for _, lines in left[0].values()), f"it printed nothing: {errors[0]}"
    if "differs" in case.notes:
        assert found != expected
        manual = (REPOSITORY / "docs" / "batch-scripts.md").read_text()
        assert case.notes["differs"] in " ".join(manual.split())
    else:
        assert found == expected, errors
        assert "complains" in case.notes or not HARMLESS.sub("", errors[1])


def _ending(task):
    if task["state"] == "canceled":
        return "canceled"
    return task["exit_code"] if task["reason"] in (None, "exit") else task["reason"]


def _ids(text):
    spans = (part.partition("-") for part in text.split(",") if part)
    return [n for first, _, last in spans for n in range(int(first), int(last or first) + 1)]
