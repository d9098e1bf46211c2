"""The local backend, and with it the node script that every backend runs."""

import json
import os
import signal

import pytest

from autoalloc.backends.local.backend import LocalBackend
from tests.backends.probe import Site, option

STAYS = "export PROBE_STAYS=1"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path, LocalBackend)


def test_each_node_gets_a_worker_and_values_stay_text(site):
    text = site.hostile
    order = site.order("local", 2, cpus=3, gpus=2, tags=(text,), resources={text: 0.5})
    site.submit(order)
    assert site.ended(order).reason is None
    first, second = site.probes(2)
    assert option(first, "--dir") == str(site.home.folder)
    assert (option(first, "--cpus"), option(first, "--gpus")) == ("3", "2")
    assert (option(second, "--tag"), option(second, "--resource")) == (text, f"{text}=0.5")
    assert not site.ran_hostile_text()
    site.discard(order)
    assert not any((site.home.folder / "allocations").iterdir())


def test_a_later_server_finds_the_workers_and_ends_them_before_teardown(site):
    order = site.order("local", 2, setup=STAYS, teardown='echo "torn down $PROBE_STAYS"')
    batch_id = site.submit(order).batch_id
    site.probes(2)
    site.backend = LocalBackend(site.home)
    assert [(each.batch_id, each.state) for each in site.list([order])] == [(batch_id, "running")]
    site.cancel(order, batch_id)
    assert site.list([order])[0].state == "ended"
    assert site.logs(order) == "torn down 1\n" * 2


def test_setup_stops_at_its_first_failure_and_names_it(site):
    setup = "lenient() { false; true; }\nlenient\nls /no/such/module\necho unreached"
    order = site.order("local", setup=setup)
    site.submit(order)
    assert site.ended(order).reason == "exit code 2"
    log = site.logs(order)
    assert "exit code 2: ls /no/such/module" in log
    assert "unreached" not in log
    assert not any(site.seen.iterdir())


def test_the_worker_s_exit_code_survives_setup_s_options_and_teardown(site):
    order = site.order("local", setup="set -euo pipefail; export PROBE_EXIT=7", teardown="exit 1")
    site.submit(order)
    assert site.ended(order).reason == "exit code 7"
    assert "teardown failed" in site.logs(order)


def test_a_killed_allocation_was_interrupted(site):
    order = site.order("local", setup=STAYS)
    leader = int(site.submit(order).batch_id)
    site.probes(1)
    os.killpg(leader, signal.SIGKILL)
    os.kill(int(next(site.seen.iterdir()).stem), signal.SIGKILL)
    assert site.ended(order).interrupted


def test_a_process_that_reuses_the_id_is_left_alone(site):
    order = site.order("local", setup=STAYS)
    batch_id = site.submit(order).batch_id
    site.probes(1)
    path = site.home.folder / "allocations" / order.token / "processes.json"
    true_record = path.read_text()
    *rest, [(pid, tick)] = json.loads(true_record)
    path.write_text(json.dumps([*rest, [(pid, tick - 1)]]))
    site.cancel(order, batch_id)
    path.write_text(true_record)
    assert site.list([order])[0].state == "running"
    site.cancel(order, batch_id)


@pytest.mark.parametrize(("code", "starts"), [(0, 1), (2, 1), (126, 1), (127, 1), (1, 3)])
def test_a_worker_that_can_never_start_is_tried_only_a_few_times(site, code, starts):
    order = site.order("local", setup=f"export PROBE_EXIT={code}", teardown="echo torn down")
    site.submit(order)
    assert site.ended(order).reason == (f"exit code {code}" if code else None)
    assert len(site.probes(starts)) == starts
    assert site.logs(order).count("torn down") == 1
