"""What `pq init` makes of a PBS server's queues and nodes."""

import pytest

from autoalloc.backends.pbs.site import Site, read_site
from autoalloc.backends.pbs.survey import Processor, read_partitions
from pilot.queuefile.parse import parse_config
from pilot.queuefile.starter import cluster_file
from tests.backends.recordings import recorded

OPEN = {"enabled": "True", "started": "True"}
PLAIN = Processor(8, 8)


def queues_of(site, scheduler="", processor=PLAIN):
    text = cluster_file("pbs", read_partitions(site, scheduler, processor))
    return list(parse_config(text, "first").queues.values())


def node(cpus, gpus=0, **more):
    has = {"resources_available.ncpus": str(cpus), "resources_available.ngpus": str(gpus)}
    return has | {"pcpus": str(cpus)} | more


def made_up(nodes, server=None, **queues):
    named = {f"n{number}": each for number, each in enumerate(nodes)}
    return Site({k: OPEN | v for k, v in queues.items()}, server or {}, named, "ann", ("a", "b"))


def test_a_real_server_with_routes_access_lists_and_an_express_queue():
    texts = [recorded(f"site-{name}").stdout for name in ("queues", "server", "nodes")]
    queues = queues_of(read_site([*texts, "user", "user"]), recorded("site-scheduler").stdout)
    assert {(q.partition, q.gpus): (q.nodes, q.walltime) for q in queues} == {
        ("workq", 0): ((1,), 7200),
        ("gpuq", 2): ((1, 2), 3600),
        ("routeq", 0): ((1,), 7200),
        ("main", 0): ((1,), 10800),
        ("main", 2): ((1, 2), 5400),
        ("capped", 0): ((1,), 86400),
        ("ours", 0): ((1,), 86400),
    }
    assert [q.name for q in queues if q.partition == "main"] == ["main", "main-gpux2"]
    assert {(queue.cpus, queue.mem) for queue in queues} == {(4, 23 << 30)}


def test_limits_on_a_jobs_totals_bound_its_nodes():
    site = made_up(
        [*[node(8)] * 20, node(96, queue="big")],
        {"resources_max.walltime": "02:00:00"},
        few={"resources_max.ncpus": "20"},
        many={"resources_min.ncpus": "80"},
        big={"resources_max.ncpus": "48"},
        prod={"queue_type": "Route", "route_destinations": "loop,many,far@other"},
        loop={"queue_type": "Route", "route_destinations": "prod"},
    )
    assert [(q.partition, q.nodes, q.cpus, q.walltime) for q in queues_of(site)][:4] == [
        ("few", (1, 2), 8, 7200),
        ("many", (10,), 8, 7200),
        ("big", (1,), 48, 7200),
        ("prod", (10,), 8, 7200),
    ]


@pytest.mark.parametrize(
    ("kind", "entries", "admitted"),
    [
        ("user", "bob,ann@*", True),
        ("user", "anna", False),
        ("user", "+,-ann", False),
        ("user", "+,-bob", True),
        ("group", "b", True),
        ("group", "c", False),
    ],
)
def test_access_lists(kind, entries, admitted):
    listed = {f"acl_{kind}_enable": "True", f"acl_{kind}s": entries}
    assert len(queues_of(made_up([node(8)], open={}, listed=listed))) == 1 + admitted


def test_an_express_queue_stays_if_it_is_the_usual_one_or_preempts_nobody():
    queues = {"fast": {"Priority": "150"}, "slow": {}}
    assert len(queues_of(made_up([node(8)], **queues))) == 1
    assert len(queues_of(made_up([node(8)], {"default_queue": "fast"}, **queues))) == 2
    scheduler = "Sched default\n    preempt_queue_prio = 151\n"
    assert len(queues_of(made_up([node(8)], **queues), scheduler)) == 2


@pytest.mark.parametrize(
    ("ncpus", "pcpus", "cpus", "constraint"),
    [(64, 64, 32, "ncpus=64"), (32, 64, 32, None), (48, 48, 48, None)],
)
def test_threads_are_told_from_cores_on_nodes_like_this_machine(ncpus, pcpus, cpus, constraint):
    site = made_up([node(ncpus, pcpus=str(pcpus))], workq={})
    (queue,) = queues_of(site, processor=Processor(32, 64))
    assert (queue.cpus, queue.constraint) == (cpus, constraint)
