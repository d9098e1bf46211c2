"""Advice is given only where the measurements support it."""

import shlex

import pytest

from pilot.model.options import make_template
from pilot.model.script import Script, Spread
from tests.server.reporting import G, measure, report, uses

LARGE = {"cpus": 8, "mem": 16 * G}


@pytest.fixture
def advise(site, monkeypatch):
    """Runs jobs, and returns the findings and options of each piece of advice."""
    use = measure(monkeypatch)

    def run(used, seconds=30, jobs=1, tasks=20, stop_after=None, **options):
        world, user = site(nodes=1, cpus=192, mem=1024 * G, gpus=tuple("01234567"))
        if used:
            use["sim"] = used
        for _ in range(jobs):
            user.submit(seconds, tasks=tasks, name="sim", **options)
        world.run_for(stop_after) if stop_after else user.wait(20_000)
        found = [("; ".join(a["findings"]), a["options"]) for a in report(world)["advice"]]
        for _, pasted in found:
            words = shlex.split(pasted)
            keywords = (word[2:].replace("-", "_") for word in words[::2])
            assert make_template(dict(zip(keywords, words[1::2], strict=True)), "/", b"")
        return found

    return run


def by_task(usual, **others):
    return lambda run: others.get(f"t{run.task}", usual)


def test_the_old_memory_limit_stays_for_the_largest_few(advise):
    used = uses(cpus=1.1, mem=by_task(2.1 * G, t3=12 * G))
    assert advise(used, **LARGE) == [
        ("asked for 8 CPUs and 16G; 95% used at most 1.1 CPUs and 2.1G", "--cpus 2 --mem 3G,16G")
    ]


def test_equal_single_jobs_are_pooled(advise):
    assert advise(uses(cpus=1.02), jobs=6, tasks=None, cpus=4) == [
        (
            "asked for 4 CPUs; all used at most 1 CPU; "
            "used up to 1G, and more will now share a node",
            "--cpus 1 --mem 1.5G",
        )
    ]


def test_one_long_task_is_enough(advise):
    assert advise(uses(cpus=3.9, mem=1), 2000, tasks=None, cpus=8) == [
        ("asked for 8 CPUs; it used at most 3.9 CPUs", "--cpus 4")
    ]


@pytest.mark.parametrize(
    ("used", "options"),
    [
        pytest.param(uses(), {"tasks": 4}, id="too few"),
        pytest.param(uses(), {"seconds": 2.5}, id="too short"),
        pytest.param(uses(mem=0, cpus=8), {}, id="memory unknown"),
        pytest.param(uses(cpus=1, peak=7.5, mem=14 * G), {}, id="bursts"),
        pytest.param(uses(), {"code": 1}, id="all failed"),
        pytest.param(
            uses(),
            {"seconds": lambda run: 20 if run.task < 6 else 900, "stop_after": 60},
            id="early",
        ),
        pytest.param(
            uses(cpus=lambda run: 8 if run.task < 5 else 1, mem=15 * G),
            {"code": lambda run: int(run.task < 5)},
            id="the failed ones needed more",
        ),
        pytest.param(uses(cpus=by_task(1, t0=8), mem=15 * G), {"time": 60.0}, id="could time out"),
        pytest.param(uses(mem=15 * G), {"time": 60.0, "seconds": by_task(30, t0=90)}, id="timeout"),
        pytest.param(uses(cpus=8), {"max_restarts": 0}, id="must not run twice"),
        pytest.param(uses(cpus=8), {"uses": by_task(1, t0=20 * G)}, id="out of memory"),
    ],
)
def test_no_advice(advise, used, options):
    assert advise(used, **LARGE, **options) == []


def test_an_older_worker_shows_no_bursts(advise):
    assert advise(lambda _, seconds: {"cpu_time": seconds, "peak_mem": 15 * G}, **LARGE) == []


def test_each_rank_keeps_equally_many_cpus(advise):
    assert advise(uses(cpus=4.5, mem=1), cpus=16, ranks_per_node=4)[0][1] == "--cpus 8"


@pytest.mark.parametrize(
    ("ranks", "spread", "options"),
    [
        (1, Spread(fills=True, cpus_per_rank=8), "--cpus 2 --mem 16G"),
        (4, Spread(ranks=4, cpus_per_rank=2), "--nodes 1 --cpus 4 --mem 16G --ranks-per-node 4"),
    ],
)
def test_a_script_keeps_what_its_directives_may_derive(advise, ranks, spread, options):
    script = {"dialect": "slurm", "script": Script("s", b"", 1, spread=spread), "nodes_given": True}
    found = advise(uses(cpus=2, mem=15 * G), ranks_per_node=ranks, **script, **LARGE)
    assert found == [("asked for 8 CPUs; all used at most 2 CPUs", options)]


def test_a_task_that_needs_its_nodes_memory_keeps_its_cpus(advise):
    assert advise(uses(mem=900 * G), tasks=5, cpus=192) == []


def test_a_whole_node_keeps_its_gpus(advise):
    used = uses(cpus=8, mem=1, gpu=7, gpu_mem=G)
    found = advise(used, tasks=5, all_cpus=True, all_gpus=True, nodes_given=True)
    assert found == [("asked for all 192 CPUs; all used at most 8 CPUs", "--cpus 8 --gpus 8")]


def test_function_calls_get_keywords(site, monkeypatch):
    measure(monkeypatch)["f"] = uses()
    world, user = site(nodes=1, cpus=8, mem=16 * G)
    user.submit_calls(5, seconds=10, name="f", **LARGE)
    world.run_for(60)
    assert [each["options"] for each in report(world)["advice"]] == ["cpus=1, mem='1.5G,16G'"]


def test_a_first_limit_that_most_outgrow(advise):
    found = advise(
        uses(mem=3 * G), mem=G, more_mem=(4 * G,), uses=lambda run: 3 * G * (run.attempt == 1)
    )
    assert found == [("20 of 20 outgrew 1G, and so ran more than once", "--mem 4G")]


@pytest.mark.parametrize(
    ("gpu", "gpu_mem", "options"),
    [
        (0, 0, "--gpus 0"),
        (None, None, None),  # the driver tells nothing
        (0, None, None),
        (0, by_task(0, t4=G), "--gpus 0.25"),
        (0.2, 10 * G, "--gpus 0.25"),
        (0.2, by_task(10 * G, t4=30 * G), "--gpus 0.5"),
        (0.9, 10 * G, None),
        (0.1, 60 * G, None),
    ],
)
def test_gpus(advise, gpu, gpu_mem, options):
    found = advise(uses(gpu=gpu, gpu_mem=gpu_mem), tasks=8, gpus=1)
    assert [pasted for _, pasted in found] == ([options] if options else [])
    assert (options == "--gpus 0") == ("held a GPU and never used it" in str(found))


@pytest.mark.parametrize(("gpu_mem", "options"), [(0, ["--gpus 0"]), (G, [])])
def test_one_task_shows_that_a_gpu_went_unused_but_not_what_share_will_do(advise, gpu_mem, options):
    found = advise(uses(gpu=0, gpu_mem=gpu_mem), tasks=None, gpus=1)
    assert [pasted for _, pasted in found] == options
