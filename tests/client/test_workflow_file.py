"""From a workflow file to what is sent, with no server. `tests/cli/test_workflows.py` runs some."""

import shlex
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pilot.client.shell_words import split
from pilot.client.workflow import submit_workflow
from pilot.model.errors import Refused
from pilot.protocol.folder import Folder
from pilot.protocol.rpc import api

G = 1 << 30


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Gives the jobs by name, in the order sent. The ids count from 101 in that order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PQ_CAMPAIGN", raising=False)

    def run(text, **typed):
        sent = {}

        def answer(method, *arguments):
            if method != "submit":
                return ()
            _, templates, specs = arguments
            for spec in specs:
                template = templates[spec.template]
                sent[spec.name] = SimpleNamespace(**template._asdict(), **spec._asdict())
            return {"jobs": range(101, 101 + len(specs)), "notes": ()}

        (tmp_path / "flow.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        caller = SimpleNamespace(folder=Folder(), starting_api=api(answer))
        run.ids, run.notes = submit_workflow(caller, "flow.yaml", typed)
        return sent

    return run


def test_parents_are_sent_first_and_ids_keep_the_file_s_order(submit):
    jobs = submit("""
        last: {command: d, after: "each, first.2", after-any: [alone, each.1]}
        first: {command: a, array: 1-3}
        each: {command: b, array: [1-3], after_each: first}
        alone: {command: c}
    """)
    assert list(jobs) == ["first", "each", "alone", "last"]
    assert submit.ids == [104, 101, 102, 103]
    assert submit.notes[0] == "Job 104 is last, in @flow."
    assert (jobs["each"].after_each, jobs["each"].array) == ((-1,), jobs["first"].array)
    last = jobs["last"]
    assert (last.after, last.after_tasks) == ((-2,), ((-1, 2),))
    assert (last.after_any, last.after_any_tasks) == ((-3,), ((-2, 1),))


def test_values_stay_as_written(submit):
    job = submit("""
        .shared: &shared {Time: 1:30:00, cpus: 4, retries: 2}
        no:
          <<: *shared
          command: [./run, 010, no, 1e3, null, {task}]
          cpu: 010
          retries:
          env: {A: no, B: 1.10, C: }
          Resource: {abaqus: 2}
          not-tag: slow
          mem: [1G, 2G]
          hold: yes
          each-line: [007, two words]
          or: [cpus=1, {mem: 4G, time: }]
    """)["no"]
    assert job.command == ("./run", "010", "no", "1e3", "null", "{task}")
    assert job.env == (("A", "no"), ("B", "1.10"), ("C", ""))
    assert (job.retries, job.hold, job.entries) == (0, True, ("007", "two words"))
    assert job.request[:2] == ((), 1) and job.request.not_tags == ("slow",)
    ways = [(r.cpus, r.mem, r.more_mem, r.time) for r in (job.request, *job.alternatives)]
    assert ways == [(10, G, (2 * G,), 5400), (1, G, (2 * G,), 5400), (10, 4 * G, (), None)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_however_it_was_saved(submit, encoding):
    assert list(submit("café:\r\n  command: a \r\n".encode(encoding))) == ["café"]


def test_the_command_line_wins_over_the_file_and_that_over_a_script(submit, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -c 2 -t 5 -J own\n#PQ --retries 1\n")
    text = """
        script: {command: job.sh, time: 1h, priority: 1, env: {A: 1, B: 1}}
        plain: {command: a, time: 1h, priority: 1, env: {A: 1, B: 1}}
    """
    script, plain = submit(text, priority="7", env=("B=2",), key="k").values()
    assert (script.request.cpus, script.request.time, script.retries) == (2, 3600, 1)
    assert (script.priority, script.key, script.dialect) == (7, "k/script", "slurm")
    assert (plain.script, plain.request.cpus, plain.env) == (None, 1, (("A", "1"), ("B", "2")))
    with pytest.raises(Refused, match="--array is for one job"):
        submit(text, array="1-2")


def test_the_campaign(submit, monkeypatch):
    def campaigns(**typed):
        jobs = submit("{a: {command: a}, b: {command: b, campaign: own}}", **typed)
        return [job.campaign for job in jobs.values()]

    assert campaigns() == ["flow", "own"]
    monkeypatch.setenv("PQ_CAMPAIGN", "set")
    assert campaigns() == ["set", "own"]
    assert campaigns(campaign="typed") == ["typed", "typed"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "1: the file has no job"),
        ("- command: a", "1: the file is not a mapping"),
        ("jobs:\n  a: {command: a}", "1: 'jobs' holds jobs"),
        ("defaults: {time: 1h}", "1: .*`.defaults: &shared`"),
        ("a: {command: a}\ntime: 1h", "2: 'time' stands where a job's name should"),
        ("a: ./run", "1: 'a' is not a job"),
        ("a: {cpus: 1}", "1: 'a' has no `command`"),
        ("a: {command: a}\na: {command: b}", "2: 'a' is repeated"),
        ("a:\n  command: a\n  tag: x\n  tags: y", "4: 'tags' is repeated"),
        ("a:\n  command: a\n  b: {command: b}", "3: .*do not indent"),
        ("a:\n  comand: a", "2: .*Did you mean 'command'"),
        ("a:\n  command: a\n  needs: b", "3: .*Did you mean 'after'"),
        ("a:\n  command: a\n  name: b", "3: .*name is the key"),
        ("a:\n  command: a\n  time: 10:00", "3: in a, --time: '10:00' is ambiguous"),
        ("a:\n  command: a\n  hold: maybe", "3: .*neither true nor false"),
        ("a:\n  command: a\n  each_line: absent", "3: .*cannot read absent"),
        ("a:\n  command: a\n  or: gpus=1.5", "3: .*neither whole GPUs"),
        ("a:\n  command: a > b", "2: .*`>` needs a shell.*sh -c"),
        ("a:\n  command: |\n    a\n    b", "2: .*a second line needs a shell"),
        ("a:\n  command:\n    a\n    b", "2: .*would join"),
        ("a:\n  command: [./a 1, ./b 2]", "2: .*words of one command"),
        ("sim: {command: a}\nb: {command: b, after: sin}", "2: .*Did you mean 'sim'"),
        ("a: {command: a, after: 12}", "1: .*--after on the command line"),
        ("a: {command: a}\na.1: {command: a}\nb: {command: b, after: a.1}", "3: .*Rename"),
        ("a: {command: a}\nb: {command: b, after_each: a.1}", "2: .*whole arrays"),
        ("a: {command: a, after: a}", "1: a cycle can never start: a after a"),
        (
            "a: {command: a, after: c}\nb: {command: b, after: a}\nc: {command: c, after_any: b}",
            "1: a cycle can never start: a after c after b after a",
        ),
    ],
)
def test_a_fault_is_named_with_its_line(submit, text, said):
    with pytest.raises(Refused, match=f"^flow.yaml, line {said}"):
        submit(text)


def test_an_operator_in_a_list_gets_a_note(submit):
    assert submit("a: {command: [tr, '|', x]}")["a"].command == ("tr", "|", "x")
    assert "`|` is a plain argument" in submit.notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("""a 'b c'"d" "" e\\ f \\\n g#h {task}\n""", ["a", "b cd", "", "e f", "g#h", "{task}"]),
        (r"""a "\$b \"c\" \d" '$e > *' x=1""", ["a", r'$b "c" \d', "$e > *", "x=1"]),
        ("a\N{NO-BREAK SPACE}b", ["a", "b"]),
        ('env bash -lc "echo $HOME | wc"', ["env", "bash", "-lc", "echo $HOME | wc"]),
    ],
)
def test_text_is_split_as_by_a_shell(text, words):
    assert split(text) == words


@pytest.mark.parametrize(
    "rest",
    ["| b", "&& b", ";b", "2>b", "<b", "&", "$B", '"$B"', "`b`", "*.c", "~/b", "{1..3}", "# b"],
)
def test_what_only_a_shell_could_do_is_refused(rest):
    with pytest.raises(Refused, match="sh -c"):
        split(f"a {rest}")


@given(st.lists(st.text()))
def test_quoted_words_come_back(words):
    assert split(shlex.join(["a", *words])) == ["a", *words]
