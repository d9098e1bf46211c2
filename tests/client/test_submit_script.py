"""`submit_script` reads directives as the command does, and `submit` says that it does not."""

import asyncio
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from pilot import AsyncClient, Refused
from pilot.client import unread_directives


def script(*lines, name="job.sh"):
    Path(name).write_text("\n".join(("#!/bin/bash", *lines, "")))
    return Path(name)


def test_the_directives_count(client):
    path = script("#SBATCH --array=1-3", "#SBATCH -c 2", "#SBATCH -o %a.out", "echo $PQ_CPUS $1")
    assert client.submit_script(path, 0.5).wait() == "finished"
    assert [Path(f"{task}.out").read_text() for task in (1, 2, 3)] == ["2 0.5\n"] * 3


@pytest.mark.parametrize("header", ["#SBATCH -c 2 -t 5", "#PBS -l ncpus=2 -j oe", "#PQ --cpus 2"])
def test_keywords_do_what_the_commands_options_do(client, shared, tmp_path, header):
    path = script(header, "#PQ --env A=1 --env B=1 --tag old --resource disk=2 --hold", "true")
    parent = client.submit(["true"], hold=True)
    job = client.submit_script(
        path,
        alloc=["one", "two"],
        env={"B": 2},
        tags="new",
        resources={"disk": 0, "licence": 1},
        after=parent,
        after_any=[],
        time=timedelta(hours=1),
        mem=iter(["1G", "2G"]),
        alternatives=[{"time": "2h"}],
        stdout=Path("log"),
        cpus=None,
        no_check=True,
    )
    typed = "--alloc one,two --env B=2 --tag new --resource disk=0 --resource licence=1 --time 1h"
    typed += f" --after {parent.id} --mem 1G,2G --or time=2h --stdout log --no-check job.sh"
    other = shared.submit(*typed.split(), cwd=tmp_path)
    ours, theirs = (shared.json("show", each) for each in (job.id, other))
    assert ours["request"]["cpus"] == 2
    assert ours | {"job": 0, "submitted": 0} == theirs | {"job": 0, "submitted": 0}


def test_notes_go_to_the_logger_once(client, caplog, capsys):
    client.submit_script(script("#SBATCH -c 1", "true", "#SBATCH -c 2"), "{entry}")
    assert ["follows the first command" in each for each in caplog.messages] == [True, False]
    assert "{entry} has no value" in caplog.messages[1]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("path", "header", "options", "message"),
    [
        ("-", "", {}, "Name a file"),
        ("job.sh", "#PQ --stdin -", {}, "no standard input for --stdin"),
        ("job.sh", "#PQ --each-line /dev/stdin", {}, "no standard input for --each-line"),
        ("typo.sh", "", {}, "There is no script typo.sh"),
        ("job.sh", "#PQ --cpu 1", {}, "job.sh, line 2"),
        ("job.sh", "#SBATCH -c 1", {"cpu": 1}, "Did you mean 'cpus'"),
        ("job.sh", "#SBATCH -c 1", {"env": 3}, "--env"),
    ],
)
def test_refusals(client, path, header, options, message):
    script(header)
    with pytest.raises(Refused, match=message):
        client.submit_script(path, **options)


def test_what_waits_on_standard_input_is_left_alone(shared, tmp_path):
    program = "import pilot, sys; pilot.Client().submit_script('job.sh').wait(); print(input())"
    script("#PQ --cpus 1", "cat")
    done = shared.run_program(sys.executable, "-c", program, input="mine\n", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("mine\n", "")


def test_asyncio(shared, caplog):
    async def main():
        async with AsyncClient(shared.dir) as pq:
            path = script("#PQ --array 1-2")
            jobs = await pq.submit_script(path), await pq.submit([path])
            return [len(await job.tasks()) for job in jobs]

    assert asyncio.run(main()) == [2, 1]
    assert len(caplog.messages) == 1


def test_submit_warns_once_for_each_script(client, caplog):
    one, other = (script("#SBATCH -c 2", name=name) for name in ("one.sh", "other.sh"))
    plain = script("true", "#SBATCH -c 2", name="plain.sh")
    client.submit([one])
    client.submit(["./one.sh"])
    client.submit_many([[one], [plain], ["bash", "-e", other, 1], ["bash", other, 2]], hold=True)
    assert caplog.messages == [
        f"pq: The directives in {name} are not read. For them to count, use submit_script."
        for name in (one, other)
    ]


def test_many_jobs_cause_few_reads_and_few_warnings(client, caplog, monkeypatch):
    paths = [script("#PQ --cpus 2", name=f"{number}.sh") for number in range(10)]
    client.submit_many([[path] for path in paths], hold=True)
    assert len(caplog.messages) == 3
    read = []
    monkeypatch.setattr(unread_directives, "has_header", lambda name, _: read.append(name))
    client.submit_many([["sh", "run.sh", number] for number in range(20)], hold=True)
    assert read == ["sh", "run.sh"]
