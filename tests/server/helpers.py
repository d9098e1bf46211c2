from pilot.model.changes import Changes


def queues(server="", **shapes):
    lines = [f"  {name}: {{{keys}}}" for name, keys in shapes.items()]
    defaults = "defaults: {backend: slurm, cpus: 4, walltime: 1h, idle_timeout: 20s}"
    return "\n".join([defaults, f"server: {{poll_interval: 5s, {server}}}", "queues:", *lines])


def bought(world):
    return [(job.order.queue.name, job.order.nodes) for job in world.batch.jobs.values()]


def queue(world, name):
    return next(each for each in world.server.call("queues", True) if each["name"] == name)


def why(world, job):
    return str(world.server.call("why", str(job), None))


def hints(world, job):
    return " ".join(world.server.call("why", str(job), None)["hints"])


def starts(world, job):
    return [each.started for each in world.referee.executions if each.run.job == job]


def until_finished(world, user, job, limit=3000):
    world.run_until(lambda: {task["state"] for task in user.tasks(job)} == {"finished"}, limit)


def states(user, job):
    """A letter for each task, such as `w` for waiting; `x` is failed."""
    return "".join(
        "x" if each["state"] == "failed" else each["state"][0] for each in user.tasks(job)
    )


def summary(world, job, task=None):
    return world.server.call("why", str(job), task)["summary"]


def retry(world, *targets, downstream=False, **changes):
    """A target is a job, or a job and a task."""
    pairs = [each if isinstance(each, tuple) else (each, None) for each in targets]
    world.referee.amended.update(range(1, world.server.state.lookup.last_job + 1))
    pairs = [(str(job), task) for job, task in pairs]
    return world.server.call("rerun", pairs, Changes(**changes), downstream, ())


def modify(world, job, **changes):
    world.referee.amended.add(job)
    return world.server.call("change", [str(job)], Changes(**changes))


def runs(world, job):
    return [each for each in world.referee.executions if each.run.job == job]


def restart(world):
    world.server.crash(downtime=1)
    world.run_for(5)
