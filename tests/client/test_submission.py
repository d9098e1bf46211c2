"""From keywords to what is sent, with no server."""

import codecs
import os
import signal
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from pilot import Refused
from pilot.client.channel import Channel
from pilot.client.environment import capture
from pilot.client.graph import gather
from pilot.client.script import launcher
from pilot.model.units import PARTS
from pilot.protocol.connection import Connection
from pilot.protocol.folder import Folder


def many(jobs, **options):
    return gather(Channel(Folder()), jobs, options)


def one(command=("true",), **options):
    submission = many([{"command": command, **options}])
    return submission.templates[0], submission.specs[0]


def test_python_values_mean_what_their_text_does():
    typed = one(
        time="90s", gpus="0.5", alloc="a,b", resources=["x=2"], signal="usr1@1m", array="0-8:2"
    )
    natural = one(
        time=timedelta(seconds=90),
        gpus=0.5,
        alloc=("a", "b"),
        resources={"x": 2},
        signal=(signal.SIGUSR1, timedelta(minutes=1)),
        array=range(0, 10, 2),
        mem=None,
    )
    assert typed == natural
    assert (typed[0].request.time, typed[0].request.gpus) == (90, PARTS // 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": "echo hi"}, "is not a list"),
        ({"command": []}, "empty"),
        ({"command": ["echo", None]}, "None is not text"),
        ({"command": ["echo", "a\0b"]}, "NUL"),
        ({"command": ["echo", "\ud800"]}, "no encoding"),
        ({"gpu": 1}, "Did you mean 'gpus'"),
        ({"gpus": 1.5}, "--gpus"),
        ({"gpus": float("nan")}, "--gpus"),
        ({"cpus": True}, "--cpus"),
        ({"time": 60}, "60m or 60s"),
        ({"time": timedelta(seconds=-1)}, "--time"),
        ({"mem": 4}, "4M or 4G"),
        ({"env": {"A=B": "c"}}, "NAME=VALUE"),
        ({"array": 5}, "range"),
        ({"array": range(0)}, "empty"),
        ({"array": [1], "each_line": ["a"]}, "only one"),
        ({"each_line": "absent.txt"}, "cannot read absent.txt"),
        ({"from_json": [object()]}, "not JSON"),
        ({"after": -1}, "neither a job"),
        ({"after": {"command": ["true"]}}, "not earlier"),
        ({"after": 12.3}, "Write a task as '12.3'"),
        ({"after_each": "12.3"}, "whole arrays"),
        ({"mem": "8G,2G"}, "does not rise"),
        ({"mem": "0,2G"}, "no limit"),
        ({"time": ["1h", "60m"]}, "does not rise"),
        ({"time": []}, "empty"),
        ({"campaign": "a,b"}, "comma"),
        ({"begin": 60}, "--begin"),
        ({"alternatives": [{}]}, "changes nothing"),
        ({"alternatives": "cpus=1 cpus=2"}, "twice"),
        ({"alternatives": "cpsu=1"}, "Did you mean 'cpus'"),
        ({"alternatives": "env=A=1"}, "the same for every way"),
        ({"alternatives": "nodes=2"}, "for every way or none"),
        ({"alternatives": "time=1m", "min_time": "1h"}, "--or 'time=1m': --min-time 1h is longer"),
        ({"alternatives": "cpus=1", "ranks_per_node": 2}, "cannot share 1 CPU"),
        ({"stdout": "{jbo}"}, "Did you mean 'job'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, words):
    with pytest.raises(Refused, match=words):
        one(**options)


def test_limits_may_rise():
    typed, natural = (
        one(mem="1K,2K", time="1m, 1h"),
        one(mem=["1K", "2K"], time=("1m", timedelta(hours=1))),
    )
    request = typed[0].request
    assert (request.mem, request.more_mem, request.time, request.more_time) == (
        1024,
        (2048,),
        60,
        (3600,),
    )
    assert typed == natural


def test_each_other_way_is_the_first_with_changes():
    first = {"gpus": 4, "tags": iter(["a"]), "resources": {"x": 1, "y": 1}, "time": "1h,2h"}
    ways = ["gpus=0 --time=4h tag=b tag=c resource=y=0", {"cpus": 8, "time": None}]
    template, _ = one(**first, alternatives=ways)
    assert template.request.cpus == 4
    assert template.alternatives == (
        template.request._replace(
            alternative=1,
            gpus=0,
            cpus=1,
            time=14400,
            more_time=(),
            tags=("b", "c"),
            resources=(("x", PARTS),),
        ),
        template.request._replace(alternative=2, cpus=8, time=None, more_time=()),
    )


def test_a_task_s_record_is_a_parent():
    first = {"command": ["a"], "array": range(3)}
    task = SimpleNamespace(job=12, task=3)
    spec = many([first, {"command": ["b"], "after": [task, 5], "after_each": first}]).specs[1]
    assert (spec.after, spec.after_tasks, spec.after_each) == ((5,), ((12, 3),), (-1,))


def test_the_campaign_defaults_to_the_variable(monkeypatch):
    monkeypatch.setenv("PQ_CAMPAIGN", "set")
    assert [one(campaign=given)[1].campaign for given in (None, "@own")] == ["set", "own"]
    monkeypatch.setenv("PQ_CAMPAIGN", "")
    assert one()[1].campaign is None


@pytest.mark.parametrize(
    "options",
    [
        *({"campaign": "c"}, {"hold": True}, {"begin": "1h"}, {"notify": True}, {"after_each": 1}),
        *({"mem": "1G,2G"}, {"time": "1h,2h"}, {"alternatives": "cpus=2"}),
        *({keyword: SimpleNamespace(job=1, task=2)} for keyword in ("after", "after_any")),
    ],
)
def test_an_older_server_is_not_sent_what_it_would_drop(options):
    submission = many([["true"]], **options)
    with pytest.raises(Refused, match="older than this pq"):
        Connection(None, {}).send_rpc(1, "submit", ("", submission.templates, submission.specs))


def test_equal_options_share_a_template_and_others_do_not():
    options = [{}, {"tags": {"a"}}, {"tags": ["a"]}, {"env": {"N": 1}}, {"env": {"N": 1.0}}, {}]
    submission = many([{"command": ["true"], **given} for given in options], alloc=iter(["q"]))
    assert [spec.template for spec in submission.specs] == [0, 1, 1, 2, 3, 0]
    assert {template.request.allocs for template in submission.templates} == {("q",)}


def test_a_generator_may_reuse_its_objects():
    def jobs():
        job = {"command": ["echo", 0], "env": {}}
        for number in range(2):
            job["command"][1] = job["env"]["N"] = number
            yield job

    submission = many(jobs())
    assert [spec.command[1] for spec in submission.specs] == ["0", "1"]
    assert [template.env for template in submission.templates] == [(("N", "0"),), (("N", "1"),)]


def test_a_job_overrides_common_options():
    first = {"command": ["a"], "name": "own", "cpus": 2}
    submission = many([first, {"command": ["b"], "after": [first, 7]}], name="common", cpus=3)
    assert [(spec.name, spec.after) for spec in submission.specs] == [
        ("own", ()),
        ("common", (-1, 7)),
    ]
    assert [template.request.cpus for template in submission.templates] == [2, 3]


SAVERS = {
    "plain": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", " \r\n\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "ansi": lambda text: text.rstrip().encode("cp1252"),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_entry_files_read_alike_however_they_were_saved(save):
    Path("lines").write_bytes(save("café $(x)\n0123\n"))
    Path("items").write_bytes(save('["café",\n{"n": 1}]\n'))
    assert one(each_line="lines")[1].entries == ("café $(x)", "0123")
    assert one(from_json=Path("items"))[1].entries == ('"café"', '{"n": 1}')


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[1,\n2\n3]", "line 3"),
        ('{"a": 1}\n{"a": 2}', "in one list"),
        ('{"a": 1}', "one JSON list"),
        ('[{"a": 1, "a": 2}]', "twice"),
        ("[]", "no entries"),
        (" \n", "file is empty"),
        ("[1,\n]", "comma follows the last"),
        ("// rates\n[1]", "no comments"),
        ("['a']", "double quotes"),
        ("[" * 5000 + "]" * 5000, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_json_is_refused(text, words):
    Path("items").write_text(text)
    with pytest.raises(Refused, match=words):
        one(from_json="items")


def test_what_belongs_to_the_host_or_its_job_stays_behind():
    environ = {"DISPLAY": ":0", "PATH": "/bin", "SLURM_CONF": "c", "TMPDIR": "/t", "X": "1"}
    assert capture(environ) == b"PATH=/bin\0SLURM_CONF=c\0TMPDIR=/t\0X=1"
    assert capture(environ | {"SLURM_JOB_ID": "3"}) == b"PATH=/bin\0SLURM_CONF=c\0X=1"
    assert capture(environ, clean=True) == b"PATH=/bin"


def test_a_local_script_needs_no_path_and_no_execute_bit():
    Path("job").write_text("#!/usr/bin/env bash\n")
    Path("true").write_text("notes, not a program\n")
    Path("windows").write_bytes(b"#!/bin/sh\r\n")
    assert launcher("job", os.getcwd()) == ("/usr/bin/env", "bash", "./job")
    assert launcher("true", os.getcwd()) == ("true",)
    with pytest.raises(Refused, match="line 1"):
        launcher("windows", os.getcwd())
