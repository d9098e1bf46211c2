"""The pbs backend against what a real OpenPBS printed."""

import asyncio
import time
from dataclasses import replace
from datetime import datetime, timezone
from itertools import pairwise

import pytest

from autoalloc.backends.base import Accepted, BackendError, Listed, Order, Rejected, Unknown
from autoalloc.backends.host import Completed, Place, Unanswered
from autoalloc.backends.local_host import LocalHost
from autoalloc.backends.pbs.backend import PbsBackend
from autoalloc.backends.pbs.limits import refusal
from autoalloc.backends.pbs.qstat import listed, read_jobs
from autoalloc.backends.pbs.qsub import qsub_command, read_submission
from autoalloc.backends.pbs.request import request_of
from autoalloc.backends.pbs.site import Site as PbsSite
from autoalloc.queue import Queue
from pilot.model.errors import Refused
from pilot.queuefile.parse import parse_config
from tests.backends.probe import Site
from tests.backends.recordings import recorded, recording


def command(nodes=2, **keys):
    queue = Queue("q", "pbs", **{"walltime": 90000.5} | keys)
    return qsub_command(Order(queue, 1, "pq-x", nodes), Place("/f", "/d", ("pq",)))


@pytest.mark.parametrize(
    ("keys", "select", "place"),
    [
        ({}, "2:ncpus=1", "scatter:exclhost"),
        ({"cpus": 8, "mem": 3 << 29}, "2:ncpus=8:mem=1536mb", "scatter"),
        (
            {"cpus": 8, "gpus": 4, "gpu_type": "a100", "exclusive": True},
            "2:ncpus=8:ngpus=4:gpu_type=a100",
            "scatter:exclhost",
        ),
        ({"cpus": 8, "constraint": "model=rom:ncpus=16"}, "2:model=rom:ncpus=16", "scatter"),
    ],
)
def test_each_node_is_one_chunk_on_a_host_of_its_own(keys, select, place):
    assert {f"select={select}", f"place={place}", "walltime=25:00:01"} <= {*command(**keys)}


def resources(words):
    return [word for option, word in pairwise(words) if option == "-l"]


@pytest.mark.parametrize(
    ("omit", "expected"),
    [
        ("select", ["ncpus=16,ngpus=8,mem=2048mb,model=rom"]),
        ("place", ["select=2:ncpus=8:ngpus=4:mem=1024mb:model=rom"]),
        ("ngpus mem", ["select=2:ncpus=8:model=rom", "place=scatter"]),
    ],
)
def test_what_is_omitted_is_not_asked_for(omit, expected):
    words = command(cpus=8, gpus=4, mem=1 << 30, constraint="model=rom", omit=tuple(omit.split()))
    assert resources(words) == [*expected, "walltime=25:00:01"]
    assert not {"-f", "-r", "-m"} & {*command(omit=("f", "r", "m"))}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("omit: gres", "Pick from select, place, ncpus, ngpus, gpu_type"),
        ("omit: select", "Add `cpus`"),
        ("omit: place, cpus: 1, exclusive: true", "Remove `exclusive`"),
    ],
)
def test_what_cannot_be_omitted_is_refused(keys, words):
    with pytest.raises(Refused, match=words):
        parse_config(f"queues: {{q: {{backend: pbs, walltime: 1h, {keys}}}}}", "f")


def test_a_shortest_walltime_lets_pbs_shrink_the_job():
    order = Order(Queue("q", "pbs", walltime=3600), 1, "pq-x", 1, min_walltime=90)
    words = qsub_command(order, Place("/f", "/d", ("pq",)))
    assert resources(words)[-1] == "min_walltime=00:01:30,max_walltime=01:00:00"


def test_a_queues_least_walltime_applies_to_the_shortest_that_a_job_may_get():
    queues = {"long": {"resources_min.walltime": "01:00:00"}}
    order = Order(Queue("q", "pbs", partition="long", walltime=7200), 1, "pq-x", 1)
    server = PbsSite(queues, {}, {}, "ann", ())
    assert refusal(server, request_of(order)) is None
    assert "00:10:00 is below" in refusal(server, request_of(replace(order, min_walltime=600)))


def test_requeueing_is_off_and_extra_args_come_last():
    words = " ".join(command(partition="a", account="b", qos="c", extra_args=("-q", "d")))
    assert " -N pq-x -r n " in words
    assert words.endswith("-q a -A b -l qos=c -q d")


@pytest.mark.parametrize(
    "setting",
    ["constraint: 'a=1+9:ncpus=4'", "constraint: rom", "qos: 'x,walltime=9'", "gpu_type: 'a:b=1'"],
)
def test_a_value_cannot_add_chunks_or_resources(setting):
    with pytest.raises(Refused, match=setting.partition(":")[0]):
        parse_config(
            f"queues: {{q: {{backend: pbs, walltime: 1h, gpus: 1, cpus: 1, {setting}}}}}", "f"
        )


@pytest.mark.parametrize(
    ("name", "permanent"),
    [
        ("unknown-queue", True),
        ("unknown-resource-in-select", True),
        ("walltime-over-limit", True),
        ("illegal-select-value", True),
        ("illegal-select-with-ncpus", True),
        ("unknown-option", True),
        ("queue-disabled", False),
        ("queued-limit", False),
        ("hook", True),
        ("hook-exception", False),
        ("server-down", False),
    ],
)
def test_a_bad_request_is_told_from_a_passing_obstacle(name, permanent):
    done = recorded(f"qsub-{name}")
    outcome = read_submission(done)
    assert outcome.permanent == permanent
    assert done.stderr.splitlines()[0] in outcome.message
    assert "usage" not in outcome.message


BANNER = "Scratch is temporarily down, and the daemon times out. Try again later.\n"


@pytest.mark.parametrize(
    ("stdout", "stderr", "permanent", "at_cap"),
    [
        ("", f"{BANNER}qsub: Unknown queue\n{BANNER}", True, False),
        ("qsub: Give a project.\n", BANNER, True, False),
        ("", f"{BANNER}ERROR: no such project\nThe help desk\n", True, False),
        ("", "Illegal use is logged.\nqsub: Queue is not enabled\n", False, False),
        ("", "qsub: Rejected.\nYou have too many jobs.\n", False, True),
        ("", "qsub: Maximum number of jobs for user a already in queue b\n", False, True),
        ("", "qsub: would exceed complex's per-user limit of jobs in 'Q' state\n", False, False),
    ],
)
def test_an_error_is_judged_by_its_own_lines(stdout, stderr, permanent, at_cap):
    outcome = read_submission(Completed(1, stdout, stderr))
    assert (outcome.permanent, outcome.at_cap) == (permanent, at_cap)


def test_the_id_is_found_among_a_wrappers_words():
    assert read_submission(recorded("qsub-ok-stdin")) == Accepted("1.pbs-login")
    assert read_submission(Completed(0, "12 hours left\n7.a.b\nBye\n", "x")) == Accepted("7.a.b")
    assert read_submission(Completed(0, "7.a\n2026\n3.5\n", "")) == Accepted("7.a")


@pytest.mark.parametrize(
    "done",
    [
        Completed(0, "", ""),
        Completed(0, "7.a\n8.a\n", ""),
        Completed(1, "7.a\n", "the wrapper cannot write its log\n"),
        Completed(-9, "", ""),
        Completed(137, "", ""),
        Completed(183, "", "qsub: End of File\n"),
        Completed(183, "", "qsub: Error (15031) submitting job\n"),
    ],
)
def test_an_answer_that_broke_off_may_hide_a_queued_job(done):
    assert isinstance(read_submission(done), Unknown)


def read_listing(done, asked):
    return [listed(batch_id, job) for batch_id, job in read_jobs(done, asked).items()]


def listing(name):
    asked = [word for word in recording(name)["argv"] if word[0].isdigit()]
    return read_listing(recorded(name), asked or ["29.pbs-login"])


@pytest.mark.parametrize(
    ("name", "state", "reason", "interrupted"),
    [
        ("queued", "pending", "Not Running: Not enough free nodes available", False),
        ("held", "pending", "held", False),
        ("vars-all", "pending", "held", False),
        ("vars-all-release", "pending", "held", False),
        (
            "x-first-node-death-default",
            "pending",
            "Not Running: Insufficient amount of resource: host",
            False,
        ),
        ("running", "running", None, False),
        ("being-deleted", "running", None, False),
        ("exiting", "running", None, False),
        ("x-finished-ok", "ended", "finished", False),
        ("x-failed", "ended", "exit code 3", False),
        ("x-walltime", "ended", "exceeded its walltime", False),
        ("x-deleted-queued", "ended", "deleted", True),
        ("x-deleted-running", "ended", "deleted", True),
        ("x-first-node-death-rn", "ended", "its first node was lost", True),
        ("x-sister-death-rn", "ended", "a node was lost", True),
    ],
)
def test_states(name, state, reason, interrupted):
    (job,) = listing(f"qstat-plain-{name}")
    assert (job.state, job.reason, job.interrupted) == (state, reason, interrupted)
    assert not job.hopeless


def test_times():
    (job,) = listing("qstat-plain-x-walltime")
    start = datetime(2026, 12, 25, 4, 31, 44, tzinfo=timezone.utc).timestamp()
    assert (job.started, job.ended) == (start, start + 37)
    assert listing("qstat-plain-x-deleted-queued")[0].started is None


def test_a_request_that_can_never_run_is_hopeless_though_its_line_is_folded():
    done = recorded("qstat-plain-queued")
    text = done.stdout.replace("Not Running: Not enough", "Can Nev\n\ter Run: Not enough")
    assert read_listing(replace(done, stdout=text), ["30.pbs-login"])[0].hopeless


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("mixed", [29, 30]), ("x-mixed", [29, 0, 30]), ("unknown", []), ("finished-ok", [])],
)
def test_a_job_that_is_gone_does_not_spoil_the_listing(name, numbers):
    found = [job.batch_id for job in listing(f"qstat-plain-{name}")]
    assert found == [f"{number}.pbs-login" for number in numbers]


@pytest.mark.parametrize(
    "name",
    [
        *("plain-server-down", "plain-x-history-off", "plain-no-jobs"),
        *("json-several", "json-server-down", "json-invalid-release"),
    ],
)
def test_a_listing_that_does_not_account_for_each_job_proves_nothing(name):
    with pytest.raises(BackendError):
        listing(f"qstat-{name}")


def test_a_listing_that_is_cut_short_proves_nothing():
    done = recorded("qstat-plain-mixed")
    for length in range(0, done.stdout.rindex("job_state"), 97):
        with pytest.raises(BackendError):
            read_listing(replace(done, stdout=done.stdout[:length]), ["29.x", "30.x"])


SITE = {"qstat -Qf": "queues", "qstat -Bf": "server", "pbsnodes -a": "nodes"}


class Replay(LocalHost):
    """Answers PBS's commands in turn: with a recording, or by raising."""

    def __init__(self, home):
        super().__init__(home)
        self.answers, self.commands = [], []

    async def run(self, argv, **options):
        if name := SITE.get(" ".join(argv[:2])):
            return recorded(f"site-{name}")
        if argv[0] == "id":
            return Completed(0, "Welcome!\nuser\n", "")
        if not argv[0].startswith(("q", "pbs")):
            return await super().run(argv, **options)
        self.commands.append(argv)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return recorded(answer) if isinstance(answer, str) else answer


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path, lambda home: None)
    site.host = Replay(site.home)
    site.backend = PbsBackend(site.host)
    site.recorded_order = replace(site.order("pbs", walltime=600), token="pq-alloc")
    return site


def test_a_poll_is_one_command(site):
    other = site.order("pbs", walltime=600)
    site.host.answers = ["qsub-ok-multinode", "qsub-ok-stdin", "qstat-plain-x-mixed"]
    site.submit(site.recorded_order)
    site.submit(other)
    with pytest.raises(BackendError):  # the recording says nothing of job 1
        site.list([site.recorded_order, other])
    assert site.host.commands[2:] == [["qstat", "-x", "-f", "29.pbs-login", "1.pbs-login"]]


def test_a_submission_that_timed_out_is_found_by_its_name_even_without_history(site):
    order = site.recorded_order
    site.host.answers = [Unanswered("no answer"), "qselect-server-down"]
    assert site.submit(order) == Unknown("no answer")
    with pytest.raises(BackendError, match="cannot connect"):
        site.list([order])
    site.host.answers = ["qselect-x-history-off", "qselect-name-none"]
    assert site.list([order]) == []
    site.host.answers = ["qselect-name", "qstat-plain-queued"]
    assert [job.batch_id for job in site.list([order])] == ["30.pbs-login"]
    assert ["-x" in argv for argv in site.host.commands[1:]] == [True, True, False, False, False]


def test_without_history_a_running_job_is_still_seen(site):
    site.host.answers = ["qsub-ok-multinode", "qstat-plain-x-history-off", "qstat-plain-running"]
    site.submit(site.recorded_order)
    assert [job.state for job in site.list([site.recorded_order])] == ["running"]


def test_an_id_that_has_gone_to_another_job_is_neither_listed_nor_deleted(site):
    order = site.order("pbs", walltime=600)
    site.host.answers = ["qsub-ok-multinode", "qstat-plain-running", *["qselect-name-none"] * 2]
    batch_id = site.submit(order).batch_id
    assert site.list([order]) == []
    site.cancel(order, batch_id)
    assert [argv[0] for argv in site.host.commands] == ["qsub", "qstat", "qselect", "qselect"]


def test_cancel_fails_only_if_the_job_may_live_on(site):
    for harmless in ("qdel-running", "qdel-finished", "qdel-unknown"):
        site.host.answers = ["qselect-name", harmless]
        site.cancel(site.recorded_order, "29.pbs-login")
        assert site.host.commands[-1][:2] == ["qdel", "29.pbs-login"]
    site.host.answers = ["qselect-name", "qdel-server-down"]
    with pytest.raises(BackendError, match="connect"):
        site.cancel(site.recorded_order, "29.pbs-login")


def test_a_qsub_that_never_started_is_a_rejection(site):
    site.host.answers = [BackendError("no route")]
    assert site.submit(site.recorded_order) == Rejected("no route", permanent=False)


def submit(site, batch_id, token="pq-alloc", nodes=1, **keys):
    order = replace(site.order("pbs", nodes, **{"walltime": 600, "cpus": 1} | keys), token=token)
    site.host.answers = [Completed(0, f"{batch_id}\n", "")]
    assert site.submit(order) == Accepted(batch_id)
    return order


def test_a_job_that_a_cached_qstat_does_not_know_is_gone_only_if_qselect_agrees(site):
    order = submit(site, "29.pbs-login")
    unknown = Completed(153, "qstat: Unknown Job Id 29.pbs-login\n", "")
    site.host.answers = [unknown, Completed(0, "29.pbs-login\n", "")]
    assert site.list([order]) == [Listed("pq-alloc", "29.pbs-login", "pending")]
    site.host.answers = ["qstat-plain-running", unknown, Completed(0, "29.pbs-login\n", "")]
    assert site.list([order]) == site.list([order])
    site.host.answers = [unknown, "qselect-name-none"]
    assert site.list([order]) == []


def test_dates_in_a_cached_listings_local_time_are_put_right(site, monkeypatch):
    (as_utc,) = listing("qstat-plain-running")
    monkeypatch.setattr(time, "time", lambda: as_utc.started + 7 * 3600 - 20)
    order = submit(site, "29.pbs-login")
    site.host.answers = ["qstat-plain-running"]
    assert site.list([order])[0].started == as_utc.started + 7 * 3600
    site.backend = PbsBackend(site.host)  # as after a restart of the server
    site.host.answers = [Completed(0, "29.pbs-login\n", ""), "qstat-plain-running"]
    assert site.list([order])[0].started == as_utc.started + 7 * 3600


@pytest.mark.parametrize(
    "answers",
    [
        ["qstat-plain-x-unrouted"],
        [Completed(153, "", "qstat: Unknown Job Id 9.login\n"), "qselect-name-none"],
    ],
)
def test_a_job_that_its_routing_queue_dropped_is_rejected_with_the_limit(site, answers):
    order = submit(site, "9.login", partition="routeq", walltime=4 * 3600)
    site.host.answers = list(answers)
    (job,) = site.list([order])
    assert (job.state, job.rejected) == ("ended", True)
    assert "walltime=04:00:00 is above the 02:00:00 in resources_max of workq" in job.reason


def test_a_job_that_pq_deleted_before_a_cache_showed_it_was_not_dropped(site):
    order = submit(site, "29.pbs-login", partition="routeq")
    unknown = Completed(153, "qstat: Unknown Job Id 29.pbs-login\n", "")
    site.host.answers = ["qselect-name", "qdel-running", unknown, "qselect-name-none"]
    site.cancel(order, "29.pbs-login")
    assert site.list([order]) == []


@pytest.mark.parametrize(("project", "hopeless"), [("large", False), ("other", True)])
def test_a_pending_job_is_held_against_the_quota_of_the_project_that_pbs_gave_it(
    site, monkeypatch, project, hopeless
):
    queues = {"q": {"max_run_res.ncpus": "[p:PBS_GENERIC=2],[p:large=64]"}}
    server = PbsSite(queues, {}, {}, "ann", ())
    monkeypatch.setattr("autoalloc.backends.pbs.backend.read_site", lambda _: server)
    order = submit(site, "1.a", cpus=4)
    lines = ["Job Id: 1.a", "Job_Name = pq-alloc", "job_state = Q", "queue = q"]
    lines += [f"project = {project}", "comment = Not Running: Not enough free nodes available"]
    site.host.answers = [Completed(0, "\n    ".join(lines), "")]
    assert site.list([order])[0].hopeless == hopeless


def test_a_pending_job_names_those_that_hold_its_place_or_its_nodes(site):
    ids = recording("qstat-plain-held-up")["argv"][2:]
    keys = [{}, {}, {}, {"nodes": 2, "cpus": 4, "gpus": 2}]
    orders = [submit(site, ids[n], f"pq-{name}", **keys[n]) for n, name in enumerate("abcd")]
    site.host.answers = ["qstat-plain-held-up"]
    assert [job.held_up_by for job in site.list(orders)] == [(), ("pq-a",), (), ("pq-a", "pq-c")]
    done = recorded("qstat-plain-held-up")
    site.host.answers = [replace(done, stdout=done.stdout.replace("gn2/0", "cn1/0"))]
    assert site.list(orders)[3].held_up_by == ("pq-a",)


@pytest.mark.parametrize("truth", ["True", "t", "Y", "1"])
def test_a_node_s_flag_matches_each_way_to_write_it(truth):
    server = PbsSite({}, {}, {}, "ann", ())
    assert server.holds({"bigmem": "True"}, {"bigmem": truth})
    assert not server.holds({"bigmem": "False"}, {"bigmem": truth})


def test_a_job_that_lost_a_node_says_so(site):
    order = submit(site, "1.a")
    job = "Job Id: 1.a\n    Job_Name = pq-alloc\n    job_state = F\n    exec_host = a/0+b/0\n"
    nodes = "a\n     state = free\n\nb\n     state = state-unknown,down\n"
    site.host.answers = [Completed(0, f"{job}    Exit_status = 271\n", ""), Completed(0, nodes, "")]
    assert site.list([order])[0].reason == "PBS lost b"


@pytest.mark.parametrize(("gpus", "permanent"), [(1, False), (2, True)])
def test_a_quota_that_is_full_is_told_from_one_that_is_too_small(site, gpus, permanent):
    site.host.answers = ["qsub-resource-limit"]
    outcome = site.submit(site.order("pbs", 2, walltime=60, cpus=1, gpus=gpus, partition="capped"))
    assert (outcome.permanent, outcome.at_cap) == (permanent, not permanent)


@pytest.mark.parametrize(
    ("nodes", "keys", "words"),
    [
        (3, {}, None),
        (1, {"partition": "main", "walltime": 10800}, None),
        (2, {"partition": "main", "gpus": 2}, None),
        (2, {"partition": "capped", "cpus": 4}, None),
        (1, {"partition": "ours", "constraint": "undeclared=yes"}, None),
        (1, {"walltime": 7201}, "above the 02:00:00 in resources_max of workq"),
        (1, {"partition": "main", "gpus": 1, "walltime": 7200}, "of small; walltime=02:00:00"),
        (1, {"partition": "main", "walltime": 14400}, "no destination of the routing queue main"),
        (3, {"partition": "capped", "cpus": 4}, "ncpus=12 is above the 8 in max_run_res"),
        (1, {"extra_args": ("-q", "theirs")}, "the list of users of theirs leaves you out"),
        (1, {"partition": "small"}, "takes routed jobs only"),
        (1, {"partition": "nope"}, "no queue nope"),
        (4, {}, "it needs 4 of the nodes of workq with ncpus=1, and there are 3"),
        (3, {"gpus": 1}, "there are 2"),
        (1, {"mem": 1 << 40}, "there are 0"),
        (1, {"constraint": "arch=aix"}, "there are 0"),
    ],
)
def test_check_tells_why_an_order_could_never_start(site, nodes, keys, words):
    order = site.order("pbs", nodes, **{"walltime": 600, "cpus": 1} | keys)
    why = asyncio.run(site.backend.check(order))
    assert words in why if words else why is None
    assert not site.host.commands
