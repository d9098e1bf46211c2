"""Random sites, workloads and mishaps, all from one seed.

`python -m tests.simulation.scenario FIRST LAST` runs a range of seeds.
"""

import contextlib
import random
import sys
import traceback

from pilot.protocol.report import Question
from tests.simulation.user import User, world_with
from tests.simulation.world import Weather

STORM = 60.0  # seconds


@contextlib.contextmanager
def naming(seed):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


def run(seed, stormy=True, planned_mishaps=None):
    """Mishaps for a while; then all heals, and everything must end."""
    with naming(seed):
        dice = random.Random(seed)
        world = world_with(queue_file(dice), seed)
        world.server.planned_mishaps = planned_mishaps or {}
        user = User(world)
        if dice.random() < 0.3:
            closes = world.now + dice.uniform(0, 2 * STORM)
            world.batch.maintenance = closes, closes + STORM
        world.batch.most_nodes = dice.choice((3, 99, 99))
        if world.config.queues and dice.random() < 0.2:
            world.upgraded_at += STORM / 2
            world.after(STORM / 2, _crash, world, dice)
        if not world.config.queues or dice.random() < 0.2:
            start_workers_by_hand(world, dice)
        for _ in range(dice.randint(2, 7)):
            world.after(dice.uniform(0, STORM / 2), _submit, user, dice)
        for _ in range(dice.choice((0, 0, 1, 4))):
            world.after(dice.uniform(1, STORM), _amend, user, dice)
        for action in forget, _add_calls, _reload_queues, _interfere:
            for _ in range(dice.choice((0, 0, 0, 1, 3))):
                world.after(dice.uniform(1, STORM), action, user, dice)
        if stormy:
            brew_storm(world, dice)
        world.run_for(STORM)
        calm(world, user)
        user.wait()
    return world


def queue_file(dice):
    server = "server: {worker_timeout: 18s, poll_interval: 5s}\n"
    if dice.random() < 0.3:
        return server + "queues: {}"
    shapes = {
        "cpu": f"{dice.choice(('cpus: 4', 'exclusive: true'))}, resources: {{licence: 2}}",
        "wide": f"cpus: 4, nodes: [2, 3], backfill: {dice.choice(('true', 'false'))}",
        "gpu": "cpus: 4, gpus: 2, nodes: [1, 2], tags: fast, mem: 64B",
        "capped": "cpus: 2, budget: 0.05",
    }
    lines = [server, "queues:"]
    for name in dice.sample(list(shapes), dice.randint(2, 4)):
        lines.append(
            f"  {name}: {{backend: slurm, {shapes[name]}, walltime: {dice.choice((60, 180))}s, "
            f"idle_timeout: {dice.choice((0, 3, 8))}s, hedge_after: {dice.choice((5, 60))}s, "
            f"max_allocations: {dice.randint(1, 3)}, min_utilization: {dice.choice((0, 0, 0.5))}, "
            f"buy_ahead: {dice.choice((0, 0, 20))}s, min_walltime: {dice.choice(('', '', '30s'))}}}"
        )
    return "\n".join(lines)


def start_workers_by_hand(world, dice):
    for _ in range(3):
        _add_capable_worker(world)
    if dice.random() < 0.5:
        world.add_node(cpus=2, mem=64, allocs=("gpu",), backfill=dice.random() < 0.5)


def _add_capable_worker(world):
    world.add_node(cpus=4, gpus=("0", "1"), mem=64, tags=("fast",), resources=(("licence", 20000),))


def _submit(user, dice):
    longest, failing = dice.choice((0.005, 0.005, 2, 12, 40)), dice.choice((0, 0, 0, 0.3))
    options = {
        "seconds": lambda run: dice.uniform(0, longest if dice.random() < 0.95 else 5),
        "code": lambda run: int(dice.random() < failing),
        "tasks": dice.choice((None, 3, 8, 30 if longest < 1 else 5)),
        "max_restarts": dice.choice((0, 3, 50, 50)),
    }
    wishes = [
        {"cpus": dice.choice((2, 4))},
        {"gpus": dice.choice((0.5, 1, 2))},
        {"nodes": dice.choice((2, 2, 3)), "all_cpus": dice.random() < 0.5},
        {"nodes": 2, "each_node": True},
        {"mem": 40},
        {"resources": (("licence", 10000),)},
        {"tags": ("fast",)},
        {"time": dice.choice((4.0, 20.0))},
        {"signal": 10, "signal_lead": 20.0, "min_time": 5.0},
        {"priority": dice.randint(-1, 2)},
        {"retries": 2},
        {"max_parallel": 2},
        {"max_per_node": 1},
        {"max_fails": 1},
    ]
    if queues := list(user.world.config.queues):
        wishes.append({"allocs": tuple(dice.sample(queues, dice.randint(1, 2)))})
    if user.jobs:
        wishes += [{kind: (dice.choice(list(user.jobs)),)} for kind in ("after", "after_any")]
    for wish in dice.sample(wishes, dice.randint(0, 3)):
        options |= wish
    if dice.random() < 0.25:
        for option in ("each_node", "after", "after_any"):  # an executor has none of these
            options.pop(option, None)
        count = options.pop("tasks") or 1
        if dice.random() < 0.3:
            user.submit_calls(count, **options)
        else:
            _drive_executor(user, dice, count, options)
    else:
        user.submit(**options)


def _drive_executor(user, dice, count, options):
    lease, world = f"{dice.getrandbits(64):x}", user.world
    user.open_executor_job(lease, count, dice.random() < 0.5, **options)
    for _ in range(dice.randint(0, 4)):
        world.after(dice.uniform(0, STORM / 3), _add_children, user, dice, lease)
    end = (dice.uniform(1, STORM / 2), user.insist, "end_leases", [lease], dice.random() < 0.8)
    user.insist("take_leases", [lease], then=lambda _: world.after(*end))


def _add_children(user, dice, lease):
    server = user.world.server
    jobs = filter(None, map(server.state.lookup.find, user.jobs)) if server.machine else ()
    leases = {job.id: job.lease for job in jobs if job.lease}
    calls = [(job, task) for job in leases for task in range(user.jobs[job])]
    for job in (job for job in leases if leases[job] == lease):
        parents = [tuple(dice.choices(calls, k=dice.choice((0, 1, 1, 5)))) for _ in range(4)]
        user.add_to_open_job(job, parents)


def _amend(user, dice):
    if not user.jobs:
        return
    job = dice.choice(list(user.jobs))
    user.world.referee.amended.add(job)
    call = dice.choice(
        [
            ("cancel", [(str(job), None)]),
            ("cancel", [(str(job), dice.randrange(user.jobs[job]))]),
            ("withdraw", job, (0, 1, 2)),
            ("retry", str(job)),
            ("retry", str(job)),
            ("modify", str(job), dice.choice((None, ())), dice.randint(0, 3), None),
            ("modify", str(job), None, None, dice.choice((6.0, 30.0))),
            ("why", str(job), None),
            ("watch", ["all"]),
            ("status",),
            ("full_report", Question(by="job", with_allocations=True, with_page=True)),
        ]
    )
    user.insist(*call)


def forget(user, dice):
    if user.jobs:
        first, last = sorted(dice.choices(list(user.jobs), k=2))
        user.world.referee.forgettable.update(range(first, last + 1))
        user.insist("forget", [f"{first}-{last}"])


def _add_calls(user, dice):
    server = user.world.server
    jobs = filter(None, map(server.state.lookup.find, user.jobs)) if server.machine else ()
    if of_calls := [job.id for job in jobs if job.template.value.interpreter and not job.lease]:
        job = dice.choice(of_calls)
        user.world.referee.extended.add(job)
        user.add_calls(job, dice.randint(1, 6))


def _reload_queues(user, dice):
    user.world.referee.has_changed_queues = True
    user.insist("load_queues", queue_file(dice), None)


def _interfere(user, dice):
    user.world.referee.has_lost_workers = True
    queue = dice.choice([*user.world.config.queues, "none"])
    calls = [("stop_workers", [dice.randint(1, 6)]), ("cancel_allocations", queue)]
    user.insist(*dice.choice([*calls, ("pause_queue", queue)]))


def brew_storm(world, dice):
    def some(*chances):
        return dice.choice((0, *chances))

    world.weather = Weather(
        crash=some(0.01, 0.05),
        full_disk=some(0, 0.03),
        batch_trouble=some(0.3),
        slow_launch=some(0.05, 0.5),
    )
    mishaps = [_crash, _stall, _exhaust_processes, _fill_folder]
    if dice.random() < 0.7:  # the other seeds show that the server's mishaps repeat no task
        world.referee.has_lost_workers = True
        world.weather.lost, world.weather.late = some(0.02, 0.2), some(0.05)
        world.weather.repeated = some(0.1)
        world.weather.multi_node = some(0.3, 0.8)
        mishaps += [_cut_link, _cut_link, _kill_node, _preempt]
    for _ in range(dice.randint(0, 8)):
        world.after(dice.uniform(0, STORM), dice.choice(mishaps), world, dice)


def _crash(world, dice):
    if world.server.machine:
        world.server.crash()


def _stall(world, dice):
    world.server.stalled_until = world.now + dice.choice((3, 25))


def _exhaust_processes(world, dice):
    if nodes := world.live_nodes():
        dice.choice(nodes).is_short_until = world.now + dice.choice((1, 10, 40))


def _fill_folder(world, dice):
    world.full_until[dice.randint(1, 4)] = world.now + dice.choice((1, 10, 40))


def _cut_link(world, dice):
    if nodes := world.live_nodes():
        dice.choice(nodes).cut_until = world.now + dice.choice((5, 12, 20, 22, 30))


def _kill_node(world, dice):
    if nodes := world.live_nodes():
        dice.choice(nodes).die()


def _preempt(world, dice):
    if jobs := world.batch.live():
        world.batch.interrupt(dice.choice(jobs))


def calm(world, user):
    world.weather = Weather()
    _heal(world, user)


def _heal(world, user):
    """What a user would do, again and again: replace hardware, resume, and move stuck work."""
    server = world.server
    if server.answers and not server.machine.trouble and server.state.lookup.unended:
        state = server.state
        by_hand = [node for node in world.nodes if not node.profile.allocation]
        usable = [
            w for w in state.registry.workers.values() if w.free.gpus and not w.group.allocation
        ]
        able = sum(not (worker.set_aside or worker.is_outdated) for worker in usable)
        if (by_hand or not world.config.queues) and able < 3:
            _add_capable_worker(world)
        for name in world.config.queues:
            if state.supply.account(name).paused:
                assert (
                    world.referee.has_lost_workers
                    or server.machine.info["epoch"] > 1
                    or (server.stalled_until)
                ), f"{name} paused in fair weather: {state.supply.account(name).paused}"
                user.insist("resume_queue", name)
        for job in list(state.lookup.unended.values()):
            if _is_stranded(world, job):
                world.referee.amended.add(job.id)
                user.insist("cancel", [(str(job.id), None)])
    world.after(20, _heal, world, user)


def _is_stranded(world, job):
    if not world.server.answers or world.server.machine.trouble:
        return False
    state, request = world.server.state, job.template.value.request
    routes = [state.router.routes(request)]
    routes += [task.task_class.routes for task in job.tasks.values() if task.task_class]
    is_spent = [("capped", 1)] in routes and not state.supply.live_in("capped")
    if is_spent and state.supply.over_budget(world.config.queues["capped"], 1, world.now):
        return True
    if request.allocs and not world.config.queues and world.referee.has_changed_queues:
        return True  # its queue is gone
    ways = [job.template.value.requests, *(task.requests for task in job.tasks.values())]
    return any(all(state.router.unrunnable(way, world.now) for way in each) for each in ways)


def main(run):
    first, last = map(int, sys.argv[1:])
    failures = 0
    for number in range(first, last + 1):
        try:
            run(number)
        except AssertionError as failure:
            failures += 1
            if first == last:
                traceback.print_exc()
            print(str(failure)[:300], flush=True)
    print(f"{last - first + 1} seeds, {failures} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(run)
