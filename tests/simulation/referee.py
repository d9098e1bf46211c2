"""Holds the invariants, from what really happens on the nodes and in the batch system."""

import re
from collections import Counter, defaultdict

from pilot.model.matching import Offer, mismatches
from pilot.model.units import PARTS, to_parts
from pilot.protocol.calls import Packed


class Referee:
    def __init__(self, world):
        self.world = world
        self.executions = []
        self.by_task = defaultdict(list)  # of first nodes
        self.amended = set()  # jobs that were canceled, retried or modified
        self.extended = set()  # jobs of function calls that were given more
        self.forgettable = set()  # jobs that `forget` was asked to drop
        self.released = set()  # jobs that `pq release` was asked for
        self.has_lost_workers = self.has_changed_queues = False

    def started(self, execution):
        self.executions.append(execution)
        execution.mark = len(self.executions)
        run = execution.run
        self._check_fit(execution)
        self._check_room(execution.node)
        if run.node_rank == 0:
            earlier = self.by_task[run.job, run.task]
            # A launch that met a shortage ran nothing, so its number is used again.
            earlier[:] = [each for each in earlier if each.has_begun or not each.ended]
            assert all(each.run.attempt != run.attempt for each in earlier), "an attempt ran twice"
            alive = [each for each in earlier if not (each.ended or each.node.cut_until)]
            assert self.has_lost_workers or not alive, "attempts overlap"
            earlier.append(execution)
            self._check_limits(execution)
            self._check_counters()
            self._check_its_turn(execution)

    def bought(self, order):
        queue, world = order.queue, self.world
        offer = _offer(queue)._replace(nodes=order.nodes)
        if order.min_walltime:
            assert queue.min_walltime <= order.min_walltime < queue.walltime
            offer = offer._replace(time=order.min_walltime)
        requests = list(self._needs(is_ahead=bool(queue.buy_ahead)))
        assert any(
            not mismatches(request, offer)
            and queue.name in (request.allocs or [queue.name])
            and order.nodes == min(size for size in queue.nodes if size >= request.nodes)
            for request in requests
        ), f"no waiting task needs {order.id}"
        alike = [job for job in world.batch.live() if job.order.queue.name == queue.name]
        assert len(alike) < queue.max_allocations, f"{order.id} is over max_allocations"

    def _needs(self, is_ahead):
        """The requests that may buy: those of tasks that nothing but a lack of nodes holds back."""
        state = self.world.server.state
        for job in state.lookup.unended.values():
            free = [task for task in job.tasks.values() if is_ahead or not task.is_unready]
            ways = [*job.template.value.requests] * bool(is_ahead or job.fresh)
            ways += [way for task in free if is_ahead or not task.run for way in task.requests]
            for way in map(state.router.with_counters, ways):
                has_counters = all(state.backlog.counters.free(c) >= n for c, n in way.counters)
                if is_ahead or (has_counters and not job.is_held):
                    yield way

    def check_the_end(self, acknowledged):
        """`acknowledged` has the number of tasks, by job id."""
        server = self.world.server
        jobs = {job["id"]: job for job in server.call("jobs", ["all"], (), 0)["rows"]}
        forgotten = self.forgettable - jobs.keys()
        acknowledged = {job: n for job, n in acknowledged.items() if job not in forgotten}
        assert {job: sum(view["tasks"].values()) for job, view in jobs.items()} == acknowledged
        totals = Counter()
        for job, view in jobs.items():
            tasks = server.call("tasks", str(job), None, (), 0)["rows"]
            assert Counter(task["state"] for task in tasks) == +Counter(view["tasks"])
            totals.update(view["tasks"])
            for task in tasks:
                self._check_outcome(task)
            if server.state.lookup.find(job).template.value.interpreter:
                results = server.call("watch_calls", job, [task["task"] for task in tasks])
                assert [row[1] for row in results] == [task["state"] for task in tasks]
            self._check_cancels(server.state.lookup.find(job), tasks)
            self._check_dependencies(server.state.lookup.find(job), jobs)
        status = server.call("status")
        assert +Counter(status["tasks"]) == +totals
        assert +Counter(status["jobs"]) == Counter(view["state"] for view in jobs.values())
        assert status["workers"]["cpus_used"] == status["workers"]["gpus_used"] == 0
        assert not server.state.reader.tasks()
        for node in self.world.live_nodes():
            node.host.check_all_is_over()
        for name, queue in self.world.config.queues.items():
            spent = self.world.batch.node_seconds_paid(name) / 3600
            assert queue.budget is None or spent <= queue.budget + 1e-6, f"{name} overspent"

    def _check_fit(self, execution):
        node, run, request = execution.node, execution.run, execution.template.request
        profile = node.profile
        left = None if node.deadline is None else node.deadline - self.world.now
        offer = Offer(
            profile.cpus, len(profile.gpus), profile.mem, profile.resources, profile.tags, 99, left
        )
        assert not mismatches(request, offer)
        assert len({each.worker for each in run.nodes} or [0]) == request.nodes
        assert run.cpus == (profile.cpus if request.all_cpus else request.cpus)
        assert request.all_gpus or len(run.gpus) == -(-request.gpus // PARTS)
        names, takes_calls = profile.allocs, bool(profile.features)
        if profile.allocation:
            order = self.world.batch.jobs[profile.allocation].order
            names, takes_calls = (order.queue.name,), takes_calls or order.queue.pq_command
            assert request.nodes <= order.nodes
            self._check_own_queue(execution, order.queue)
        elif names and not profile.backfill:
            assert request.allocs, "an unpinned task on a named worker"
        assert takes_calls or not execution.template.interpreter, "a call on an old worker"
        if request.allocs and run.job not in self.amended:
            assert set(names) & set(request.allocs), "a pinned task ran elsewhere"

    def _check_own_queue(self, execution, queue):
        request = execution.template.request
        if queue.backfill or request.allocs or self.has_changed_queues:
            return
        for other in self.world.config.queues.values():
            fits = other.cpus and not other.gpus and not mismatches(request, _offer(other))
            if fits and execution.run.job not in self.amended:
                is_wider = queue.size_for(request.nodes) > other.size_for(request.nodes)
                assert not (is_wider or queue.gpus), f"a task of {other.name} ran in {queue.name}"

    def _check_room(self, node):
        used = Counter()
        for execution in node.running.values():
            request = execution.template.request
            used.update({"cpus": execution.run.cpus, "mem": request.mem, **dict(request.resources)})
            for gpu in execution.run.gpus:
                used["gpu", gpu] += PARTS if request.all_gpus else min(request.gpus, PARTS)
        profile = node.profile
        offered = {"cpus": profile.cpus, "mem": profile.mem, **dict(profile.resources)}
        offered |= {("gpu", gpu): PARTS for gpu in profile.gpus}
        assert all(amount <= offered[what] for what, amount in used.items()), "oversubscribed"

    def _check_limits(self, execution):
        template, job = execution.template, execution.run.job
        if job in self.amended or self.has_lost_workers:
            return  # an attempt that was given up on may still be dying
        if template.max_per_node:
            nodes = [n for n in self.world.nodes if n.profile.host == execution.node.profile.host]
            here = {e.run.id for node in nodes for e in node.running.values() if e.run.job == job}
            assert len(here) <= template.max_per_node
        if template.max_parallel:
            running = (each.run for node in self.world.nodes for each in node.running.values())
            assert len({run.id for run in running if run.job == job}) <= template.max_parallel

    def _check_counters(self):
        running = (each for node in self.world.nodes for each in node.running.values())
        used = Counter()
        for request in {each.run.id: each.template.request for each in running}.values():
            used.update(dict(request.counters))
        for name, total in self.world.config.server.resources.items():
            assert used[name] <= to_parts(total) or self.has_lost_workers, f"too many {name}"

    def _check_its_turn(self, execution):
        """Whatever users have retried, canceled or forgotten."""
        run, now = execution.run, self.world.now
        submitted, spec = self.world.specs.get(run.name, (now, None))
        if spec is None:
            return
        assert now >= submitted + spec.begin, "a start before its --begin"
        assert not spec.hold or run.job in self.released, "it is held"
        parents = [*spec.after_tasks, *((parent, run.task) for parent in spec.after_each)]
        if execution.template.interpreter and execution.template.interpreter.lease:
            parents += Packed.read(run.entry).parents
        parents += [
            key for key in self.by_task if key[0] in spec.after and key[0] not in self.extended
        ]
        for parent in parents:
            executions = self.by_task.get(parent, ())
            assert any(each.exit_code == 0 for each in executions), f"a start before {parent}"
        for parent in spec.after_any_tasks:
            is_over = all(each.ended for each in self.by_task.get(parent, ()))
            assert is_over or parent[0] in self.amended or self.has_lost_workers

    def _check_outcome(self, task):
        assert task["state"] in ("finished", "failed", "canceled")
        executions = self.by_task[task["job"], task["task"]]
        if re.search("No space|ulimit", task["message"] or ""):
            assert "--max-restarts" in task["message"] or self.has_lost_workers, (
                "a shortage's victim"
            )
        if task["state"] != "canceled":
            assert all(each.run.attempt <= task["attempt"] for each in executions), "a stale result"
        if task["state"] == "finished" or task["reason"] == "exit":
            source = self.executions[task["peak_mem"] - 1].run
            told = (task["job"], task["task"], task["attempt"])
            assert (source.job, source.task, source.attempt) == told, "a stale result"
        if task["state"] == "finished":
            (last,) = (each for each in executions if each.run.attempt == task["attempt"])
            assert (last.exit_code, last.node.profile.host) == (0, task["nodes"][0])
            if not self.has_lost_workers and task["job"] not in self.amended and not last.run.nodes:
                again = [e for e in executions[:-1] if e.exit_code == 0 and not e.is_out_of_time]
                assert not again, "a task ran twice, though no worker was lost"

    def _check_cancels(self, job, tasks):
        """A task is canceled for a dependency only if a parent of its own did not finish."""
        record, lookup = job.record, self.world.server.state.lookup
        parents = {*record.after, *record.after_each, *dict(record.after_tasks)}
        if job.lease:
            for task in (task["task"] for task in tasks if task["reason"] == "dependency"):
                own = self.world.server.state.call_parents.of(job, task)
                results = [lookup.call_result(*each) for each in own]
                assert not all(each and each.state == "finished" for each in results)
        elif parents.isdisjoint(self.amended | self.forgettable):
            self._check_cancels_of_commands(job, tasks)

    def _check_cancels_of_commands(self, job, tasks):
        record, lookup = job.record, self.world.server.state.lookup
        for task in (task["task"] for task in tasks if task["reason"] == "dependency"):
            own = [*record.after_tasks, *((parent, task) for parent in record.after_each)]
            states = [lookup.task_states(parent, [n])[n] for parent, n in own]
            states += [lookup.find(parent).state for parent in record.after]
            assert set(states) - {"finished"}, f"task {job.id}.{task} was canceled for nothing"

    def _check_dependencies(self, job, views):
        starts = [each.started for each in self.executions if each.run.job == job.id]
        for parent in (*job.record.after, *job.record.after_any):
            if starts and parent not in self.amended | self.extended | self.forgettable:
                assert views[parent]["ended"] <= min(starts)
                assert parent not in job.record.after or views[parent]["state"] == "finished"


def _offer(queue):
    resources = tuple((name, to_parts(n)) for name, n in queue.resources.items())
    return Offer(
        queue.cpus, queue.gpus, queue.mem, resources, queue.tags, queue.nodes[-1], queue.task_time
    )
