"""Times the report of a made-up night: `python -m tests.benchmarks.report TASKS JOBS NODES [PAGE]`.

The rows are written straight into a store on disk. The server's own code then answers.
"""

import heapq
import random
import sys
import tempfile
import time
from pathlib import Path

from autoalloc.allocation import ENDED, Allocation
from autoalloc.backends.base import Order
from pilot.cli.render.report.page import report_page
from pilot.model.job import FAILED, FINISHED, Template
from pilot.model.matching import Request
from pilot.protocol import wire
from pilot.protocol.messages import Measured, Profile
from pilot.protocol.report import Question
from pilot.queuefile.parse import parse_config
from pilot.server.api.report import answers
from pilot.server.entities.job import Job
from pilot.server.jobs.faults import Faults
from pilot.server.recovery import restored_state
from pilot.server.store import format as store_format
from pilot.server.store.records import JobRecord, Outcome, WorkerRecord
from pilot.server.store.writer import StoreWriter

CONFIG = parse_config("queues: {cpu: {backend: slurm, cpus: 32, walltime: 2d}}", "queues")
NIGHT, CPUS, PER_NODE, G = 12 * 3600, 8, 4, 2**30
ERRORS = ("ValueError: no atoms in in/{}.xyz", "SCF failed to converge after {} steps")


def fill(state, writer, start, tasks, jobs, nodes):
    chance = random.Random(0)
    joins = [start + 600 + n // 4 * 4 * NIGHT / 3 / nodes for n in range(nodes)]
    slots = sorted((joins[n], n) for n in range(nodes) for _ in range(PER_NODE))
    used, request = [0.0] * nodes, Request(cpus=CPUS, mem=16 * G)
    template = state.lookup.templates.share(Template(request, "/"))
    for number in range(1, jobs + 1):
        count, kind = tasks // jobs, number * min(jobs, 12) // (jobs + 1)
        record = JobRecord(("sim",), f"stage-{kind}", ((0, count, 1),), None, (), (), None, start)
        job = Job(number, template, record._replace(campaign=f"scan-{kind % 3}"))
        job.cursor, job.started, job.ended, job.ran = count, slots[0][0], start, None
        for task in range(count):
            began, node = heapq.heappop(slots)
            length = NIGHT * 0.7 * nodes * PER_NODE / tasks * chance.uniform(0.2, 1.8)
            heapq.heappush(slots, (began + length, node))
            used[node] += length / PER_NODE
            load, has_failed = 1 + kind % 3 * 3.3, kind == 1 and chance.random() < 0.02
            outcome = Outcome(
                *((FAILED, "exit", 1) if has_failed else (FINISHED, None, 0)),
                *(None, 1, "cpu", str(node // 4), (f"n{node}",), began, began + length),
                cpu_time=load * length,
                peak_mem=int(chance.uniform(1.5, 2.1) * G),
                stderr_tail=chance.choice(ERRORS).format(task) if has_failed else None,
                request=request,
                measured=Measured(load * 1.1),
                cpus=CPUS,
                gpus=0,
            )
            writer.put_outcome(number, task, outcome, None, 0)
            job.failed, job.ended = job.failed + has_failed, max(job.ended, began + length)
        job.finished = count - job.failed
        writer.put_job(number, template.id, job.record)
        writer.put_progress(number, job.progress())
        writer.put_job_end(number, job.state, job.ended)
        writer.commit()
    writer.put_meta("last_job", jobs)
    put_nodes(writer, start, joins, {node: end for end, node in sorted(slots)}, used)


def put_nodes(writer, start, joins, ends, used):
    for first in range(0, len(joins), 4):
        nodes = range(first, min(first + 4, len(joins)))
        order = Order(
            queue=CONFIG.queues["cpu"], number=first // 4, nodes=len(nodes), token=f"t{first}"
        )
        bought = Allocation(
            order, max(joins[first] - 1800, start), state=ENDED, batch_id=str(first // 4)
        )
        bought.started, bought.ended = joins[first] - 30, max(ends[n] for n in nodes) + 120
        bought.usage.node_seconds = sum(used[n] for n in nodes)
        writer.put_allocation(bought)
        for node in nodes:
            profile = Profile(str(node), f"n{node}", 1, CPUS * PER_NODE, allocation=order.token)
            record = WorkerRecord(profile, 1, joins[node], state="stopped", left=bought.ended)
            writer.put_worker(node + 1, record)
    writer.commit()


def timed(state, question, now):
    steps, longest, began, is_done = answers.to(state, question), 0.0, time.process_time(), False
    while not is_done:
        before = time.process_time()
        is_done, answer = state.slicer.run(steps, now)
        data = wire.pack(answer)
        longest = max(longest, time.process_time() - before)
    spent = time.process_time() - began
    asked = {k: v for k, v in question._asdict().items() if v != Question._field_defaults[k]}
    print(f"{spent:6.2f} s, longest turn {1000 * longest:3.0f} ms, {len(data):9,} bytes: {asked}")
    return wire.unpack(data)


def main(tasks, jobs, nodes, page=None):
    with tempfile.TemporaryDirectory() as folder:
        store_format.create(path := f"{folder}/store.db")
        writer, now = StoreWriter(database := store_format.connect(path)), time.time()
        database.execute("PRAGMA synchronous = OFF")

        def state():
            return restored_state(writer, Faults(), CONFIG, 1, 0, now, print)

        fill(state(), writer, now - 2 * NIGHT, int(tasks), int(jobs), int(nodes))
        for question in (Question(), Question(by="job"), Question(ago=60)):
            timed(state(), question, now)
        html = report_page(timed(state(), Question(with_page=True), now), ())
        print(f"The page has {len(html):,} characters.")
        if page:
            Path(page).write_text(html, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
