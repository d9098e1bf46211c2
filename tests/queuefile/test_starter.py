"""First queue files, for sites less tidy than the lab."""

from dataclasses import replace

from autoalloc.backends.slurm import survey as slurm
from autoalloc.queue import Queue
from pilot.queuefile.parse import parse_config
from pilot.queuefile.starter import cluster_file, machine_file

PARTITIONS = """\
PartitionName=condo AllowAccounts=lab1,lab2 Default=NO MaxTime=7-00:00:00 State=UP MaxMemPerCPU=100
PartitionName=debug AllowAccounts=ALL Default=NO MaxTime=00:30:00 State=UP
PartitionName=main AllowAccounts=ALL Default=YES MaxNodes=2 MaxTime=02:00:00 MinNodes=0 State=UP
PartitionName=wide.1 AllowAccounts=ALL Default=NO MaxTime=UNLIMITED MinNodes=16 State=UP
PartitionName=old AllowAccounts=ALL Default=NO MaxTime=UNLIMITED State=DRAIN
"""
SMT = "CoresPerSocket=32 Sockets=2 ThreadsPerCore=2 CPUTot=128 RealMemory=257000 MemSpecLimit=1000"
NODES = f"""\
NodeName=c1 {SMT} Gres=(null) Partitions=main,debug,condo Reason=was Gres=gpu:9
NodeName=c2 {SMT} CPUEfctv=124 Gres=(null) Partitions=main
NodeName=c3 {SMT} CoreSpecCount=4 Gres=(null) Partitions=main
NodeName=g1 {SMT} Gres=gpu:a100:2(S:0),gpu:a100:2(S:1,2),shard:64 Partitions=main
"""


def queues_of(backend, partitions):
    return parse_config(cluster_file(backend, partitions), "first").queues


def slurm_partitions():
    def ask(*argv, timeout):
        return {"partition": PARTITIONS, "node": NODES}.get(argv[-1], "")

    return slurm.partitions(ask)


def test_slurm():
    queues = queues_of("slurm", slurm_partitions())
    assert list(queues) == ["main", "main-a100x4", "debug", "wide_1", "condo"]
    assert [name for name, queue in queues.items() if queue.pinned_only] == ["debug"]
    main = Queue(
        "main",
        "slurm",
        "main",
        nodes=(1, 2),
        walltime=7200,
        cpus=60,
        mem=250 << 30,
        max_allocations=4,
    )
    assert queues["main"] == main
    assert queues["main-a100x4"] == replace(
        main, name="main-a100x4", nodes=(1,), cpus=64, gpus=4, gpu_type="a100"
    )
    wide = queues["wide_1"]
    assert (wide.partition, wide.nodes, wide.cpus, wide.exclusive) == ("wide.1", (16,), None, True)
    assert (queues["condo"].mem, queues["condo"].walltime) == (6400 << 20, 7 * 86400)


def test_a_queue_that_was_left_out_works_once_uncommented():
    text = cluster_file("slurm", slurm_partitions())
    text = text[: text.index("queues:\n")] + "queues:\n" + text[text.index("  # old:") :]
    text = text.replace("  # old:", "  old:").replace("\n  #   ", "\n    ").replace("module", "#")
    assert parse_config(text, "first").queues["old"].partition == "old"


def test_a_machine_without_a_batch_system():
    queue = Queue("local", "local", cpus=6, gpus=1, max_allocations=1)
    assert parse_config(machine_file(queue), "first").queues == {"local": queue}
