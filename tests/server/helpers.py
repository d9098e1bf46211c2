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
