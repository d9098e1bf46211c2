import json
import re
from dataclasses import fields

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autoalloc.queue import Queue
from pilot.model import limits
from pilot.model.config import ServerSettings
from pilot.model.errors import Refused
from pilot.queuefile.keys import QUEUE_KEYS, SERVER_KEYS
from pilot.queuefile.parse import parse_config
from tests.support import REPOSITORY

EVERY_KEY = """\
defaults:
  backend: slurm
  account: 0123
  walltime: 01:30:00
queues:
  gpu:
    partition: no
    constraint: a100|h100
    qos: 1e5
    extra_args: [--reservation=café, -C x]
    nodes: [2, 1]
    cpus: 8
    gpus: 4
    gpu_type: a100
    mem: 1.5G
    exclusive: yes
    hyperthreads: true
    tags: fast
    resources: {scratch_GB: 500, licence: 0.5}
    max_allocations: 3
    max_pending: 1
    min_utilization: 50%
    budget: 12.5
    idle_timeout: 30s
    hedge_after: 1h
    backfill: on
    setup: |
      module load \\
        cuda
    teardown: [sync, date]
    submit_host: me@login
    pq_command: ~/bin/pq
  pool: {backend: ssh, hosts: [one, two], walltime: }
server:
  host: 127.0.0.1
  port: 4000
  max_allocations: 5
  poll_interval: 10s
  worker_timeout: 1m
"""
SLURM = "backend: slurm, walltime: 1h"


def parse(text):
    return parse_config(text, "q.yaml")


def one(keys):
    return f"queues:\n  q: {{{keys}}}\n"


def test_every_key_is_read_and_scalars_stay_text():
    config = parse(EVERY_KEY)
    assert config.queues["gpu"] == Queue(
        name="gpu",
        backend="slurm",
        partition="no",
        constraint="a100|h100",
        account="0123",
        qos="1e5",
        extra_args=("--reservation=café", "-C", "x"),
        nodes=(1, 2),
        walltime=5400,
        cpus=8,
        gpus=4,
        gpu_type="a100",
        mem=3 << 29,
        exclusive=True,
        hyperthreads=True,
        tags=("fast",),
        resources={"scratch_GB": 500, "licence": 0.5},
        max_allocations=3,
        max_pending=1,
        min_utilization=0.5,
        budget=12.5,
        idle_timeout=30,
        hedge_after=3600,
        backfill=True,
        setup="module load \\\n  cuda",
        teardown="sync\ndate",
        submit_host="me@login",
        pq_command="~/bin/pq",
    )
    # It has no use for the default account, and undoes the default walltime.
    assert config.queues["pool"] == Queue("pool", "ssh", hosts=("one", "two"))
    assert config.server == ServerSettings("127.0.0.1", 4000, 5, 10, 60)


def test_every_field_has_a_key_and_a_line_in_the_manual():
    assert list(QUEUE_KEYS) == [field.name for field in fields(Queue)][1:]
    assert list(SERVER_KEYS) == [field.name for field in fields(ServerSettings)]
    rows = re.findall(r"^\| ([^|]*) \|", (REPOSITORY / "docs/queues.md").read_text(), re.MULTILINE)
    assert {*QUEUE_KEYS, *SERVER_KEYS} <= set(re.findall(r"`(\w+)`", " ".join(rows)))


def test_a_batch_queue_without_cpus_is_exclusive():
    assert parse(one(SLURM)).queues["q"].exclusive
    assert not parse(one(f"{SLURM}, cpus: 2")).queues["q"].exclusive


@pytest.mark.parametrize("text", ["queues: {}", "queues:", "---\nqueues: {}\n...\n---\n"])
def test_no_queues(text):
    assert parse(text).queues == {}


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n").rstrip(),
        lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        lambda text: re.sub(r"(?m)^    \w+:|^\w+:", lambda key: key[0].upper(), text),
        lambda text: re.sub(r"(?m)^ +\w+:", lambda key: key[0].replace("_", "-"), text),
        lambda text: text.replace("1.5G", "1.5gb").replace("30s", "30S").replace("slurm", "Slurm"),
    ],
    ids=["windows", "blanks", "no-break spaces", "capitals", "hyphens", "units"],
)
def test_files_as_people_save_them(saved):
    assert parse(saved(EVERY_KEY)) == parse(EVERY_KEY)


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_files_that_programs_write(dump):
    setup = "echo 🙂" if dump is json.dumps else "echo" + " many words" * 30
    text = dump({"queues": {"q": {"backend": "local", "setup": setup, "mem": None}}})
    assert parse(text).queues["q"] == Queue("q", "local", setup=setup)


def test_a_queue_may_build_on_another():
    text = "queues:\n  b: &b {backend: local, max_pending: 1}\n  a: {<<: *b, Max-Pending: 5}\n"
    assert list(parse(text).queues.values()) == [
        Queue("b", "local", max_pending=1),
        Queue("a", "local", max_pending=5),
    ]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "no `queues:`"),
        ("- a", 1, "holds a list"),
        ("queue:\n  q: {}", 1, "Did you mean 'queues'"),
        ("queues:\nq:\n  backend: local", 2, "indent it"),
        ("queues:\n  backend: local", 2, "where a queue's name should"),
        ("queues:\n  q:\n    backend: local\n    waltime: 1h", 4, "'waltime'.*'walltime'"),
        ("queues:\n  q:\n    backend: local\n\tcpus: 1", 4, "tab"),
        ("queues:\n  q:\n    backend: local\n    cpus:1\n    gpus: 1", 4, "space after the key"),
        ("queues:\n  q:\n    cpus:1\n    backend: local", 3, "space after the key"),
        ("queues:\n  q:\n    cpus: 1\n    CPUs: 2", 4, "'CPUs' is repeated.*line 3"),
        ("queues:\n  q: {backend: local}\n  q: {backend: local}", 3, "'q' is repeated"),
        ("queues:\n  q:\n    setup:\n      a\n      b", 3, r"`setup: \|`"),
        ("queues:\n  q:\n    setup: 'a\n    cpus: 1", 3, "never closed"),
        ("queues:\n  q: {backend: local\n  r: {}", 2, "brackets"),
        ("queues: {}\n---\nqueues: {}", 3, "second document"),
        ("queues:\n  q\0: {}", 2, "control character"),
        ("```yaml\nqueues: {}\n```", 1, "Markdown"),
        ("queues:\n  a,b: {backend: local}", 2, "comma"),
        ("queues:\n  gpu.1: {backend: local}", 2, "dot and a number"),
        ("queues: {}\nserver: {port: 70000}", 2, "port of server"),
        ("queues: {}\nserver: {poll_interval: 0s}", 2, "poll_interval of server"),
        ("defaults: {cpus: many}\nqueues: {}", 1, "cpus of defaults"),
        (one("cpus: 1"), 2, "has no backend"),
        (one("backend: slrum"), 2, "Did you mean 'slurm'"),
        (one("backend: slurm"), 2, "walltime of queue 'q'"),
        (one("backend: slurm, time: 1h"), 2, "Did you mean 'walltime'"),
        (one("backend: slurm, walltime: 10:00"), 2, "walltime.*ambiguous"),
        (one("backend: local, partition: x"), 2, "for slurm and pbs"),
        (one("backend: local, poll_interval: 1s"), 2, "under `server:`"),
        (one("backend: ssh"), 2, "needs machines"),
        (one("backend: ssh, hosts: a, nodes: 2"), 2, "more than its 1 host"),
        (one("backend: ssh, hosts: -v"), 2, "not a host"),
        (one("backend: ssh, hosts: 'cn[1-4]'"), 2, "Name each machine"),
        (one(f"{SLURM}, gpus: 4"), 2, "exclusive: true"),
        (one(f"{SLURM}, exclusive: false"), 2, "Add `cpus`"),
        (one(f"{SLURM}, gpu_type: a100"), 2, "no GPUs"),
        (one(f"{SLURM}, nodes: 1-4"), 2, "list each size"),
        (one(f"{SLURM}, nodes: [0]"), 2, "from 1"),
        (one(f"{SLURM}, nodes: 1, 2"), 2, "brackets or quotes"),
        (one(f"{SLURM}, cpus:8"), 2, "space after the colon"),
        (one(f"{SLURM}, mem: 4000"), 2, "mem.*ambiguous"),
        (one(f"{SLURM}, mem: 0"), 2, "--mem=0"),
        ("server:\n  resources: [abaqus]", 2, "names with amounts"),
        ("server:\n  resources:\n    abaqus: many", 2, "abaqus: 'many'"),
        (
            one(f"{SLURM}, resources: {{b: 1}}") + "\nserver:\n  resources:\n    a: 1\n    b: 2",
            7,
            "'b' is counted over all nodes here, but queue 'q' offers it",
        ),
        ("server:\n  notify: yes", 2, "Give a shell line"),
        ("server:\n  notify: me@example.org", 2, "Give a shell line"),
        ("server:\n  notify: [mail, me]", 2, "not a list"),
        ("server:\n  notify:\n    cd logs\n    cat >> events", 2, "join these lines"),
        (one(f"{SLURM}, backfill: maybe"), 2, "neither true nor false"),
        (one(f"{SLURM}, min_utilization: 50"), 2, "0.5 or 50%"),
        (one(f"{SLURM}, budget: nan"), 2, "node-hours"),
        (one(f"{SLURM}, resources: {{disk: lots}}"), 2, "disk: 'lots'"),
        (one(f"{SLURM}, constraint: [a|b]"), 2, "put it in quotes"),
        (one(f"{SLURM}, constraint: !gpu "), 2, "tag"),
        (one(f'{SLURM}, account: "a\\nb"'), 2, "line break"),
        (one(f'{SLURM}, setup: "\\U99999999"'), 2, "out of range"),
        (one(f'{SLURM}, setup: "\\ud800"'), 2, "whole character"),
        (one(f'{SLURM}, setup: "\\0"'), 2, "NUL"),
    ],
)
def test_a_mistake_gets_the_file_the_line_and_the_cause(text, line, words):
    with pytest.raises(Refused, match=f"^q.yaml, line {line}: .*{words}"):
        parse(text)


@pytest.mark.parametrize(
    ("backend", "arguments", "words"),
    [
        *[("slurm", [word], "`nodes`") for word in ("--nodes=2", "-N2", "-N 2", "-HN2")],
        ("slurm", ["--time", "10"], "`walltime`"),
        ("slurm", ["--job=x"], "name"),
        ("slurm", ["--array=1-5"], "one batch job"),
        ("slurm", ["--mem=0", "job.sh"], "neither an option nor its value"),
        ("slurm", ["--mem=0 --nodes=2"], "several options"),
        ("pbs", ["-l select=2:ncpus=1"], "`nodes`"),
        ("pbs", ["-lmem=1gb,walltime=01:00:00"], "`walltime`"),
        ("pbs", ["-N", "x"], "name"),
    ],
)
def test_extra_args_leave_the_plan_alone(backend, arguments, words):
    with pytest.raises(Refused, match=f"extra_args of queue 'q': .*{words}"):
        parse(one(f"backend: {backend}, walltime: 1h, extra_args: {json.dumps(arguments)}"))


def test_extra_args_that_only_look_alike_pass():
    arguments = ["--nodelist=cn1", "--time-min=5", "--wait-all-nodes=1", "-pNight", "--tmp", "1G"]
    queue = parse(one(f"{SLURM}, extra_args: {json.dumps(arguments)}")).queues["q"]
    assert queue.extra_args == tuple(arguments)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases written out",
        ),
        ("queues: &self {q: *self}", "no finished anchor"),
        ("queues: " + "[" * 100_000, "nested over 100"),
        ("#" * (limits.QUEUE_FILE_BYTES + 1), "over 1M"),
    ],
    ids=["aliases", "cycle", "nesting", "length"],
)
def test_a_file_that_would_exhaust_the_server_is_refused(text, words):
    with pytest.raises(Refused, match=words):
        parse(text)


def assert_understood_or_refused(text):
    try:
        config = parse(text)
    except Refused as error:
        assert re.match(r"q.yaml, line [1-9]\d*: ", str(error))
        str(error).encode()
        return
    for queue in config.queues.values():
        assert queue.nodes[0] >= 1
        assert queue.walltime or queue.backend in ("local", "ssh")


SYNTAX = [*"[]{}:,-#&*!|>'\"%@`?\\\t\n ", ": ", "\n  ", "<<: ", "&a ", "*a", "---\n", "\x85", "\\u"]
EDITS = st.tuples(
    st.integers(0, len(EVERY_KEY)),
    st.integers(0, 12),
    st.sampled_from(SYNTAX) | st.text(max_size=3),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_any_damage_gives_a_config_or_a_refusal(edits):
    text = EVERY_KEY
    for place, cut, insertion in edits:
        text = text[:place] + insertion + text[place + cut :]
    assert_understood_or_refused(text)


@settings(max_examples=300)
@given(st.sampled_from(["slurm", "pbs", "local"]), st.sampled_from(list(QUEUE_KEYS)), VALUES)
def test_any_value_gives_a_config_or_a_refusal(backend, key, value):
    queue = {"backend": backend, "walltime": "1h", key: value}
    assert_understood_or_refused(json.dumps({"queues": {"q": queue}}))
