import re

from tests.engines.helpers import run, write
from tests.engines.test_snakemake import SNAKEMAKE

QUEUES = """\
defaults: {backend: local, cpus: 4, mem: 8G, nodes: [1, 2]}
queues:
  cpu: {}
  gpu: {gpus: 4, gpu_type: a100}
"""
# In place of Snakemake on the node, which takes a second to start, this reports the job's share.
REPORT = (
    'echo "$PQ_ALLOC $PQ_NUM_NODES $PQ_NUM_RANKS $PQ_CPUS'
    ' $(echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w)"; exit; :'
)


def test_each_resource_is_honoured_or_refused(pq):
    pq.start(QUEUES)
    # The queue, its nodes, its ranks, and the CPUs and GPUs of the first node.
    honoured = {
        "cpus_per_task=4": "cpu 1 1 4 0",
        "cpus_per_task=-1, slurm_account='x', qos='long', constraint=''": "cpu 1 1 1 0",
        "nodes=2, tasks_per_node=4": "cpu 2 8 4 0",
        "tasks=8, mpi='mpirun'": "cpu 2 8 4 0",
        "tasks=3, cpus_per_task=2, mpi='srun'": "cpu 2 3 4 0",
        "nodes=2, tasks=4": "cpu 2 4 2 0",
        "slurm_partition='gpu'": "gpu 1 1 1 0",
        "gres='gpu:2'": "gpu 1 1 1 2",
        "gres='gpu:2', gpu_model='a100', cpus_per_gpu=2": "gpu 1 4 4 2",
        "gpu_model='a100'": "gpu 1 1 1 1",
        "gpu='0.5', gpu_model='a100'": "gpu 1 1 1 1",
        "gpu=0, tasks_per_gpu=2": "cpu 1 1 1 0",
        "gpu=0, nvidia_gpu=2": "gpu 1 2 1 2",
        "slurm_extra='-p gpu'": "gpu 1 1 1 0",
        "slurm_extra='-G 1', gpu_manufacturer='nvidia'": "gpu 1 1 1 1",
        "slurm_partition='big', pq_alloc='cpu'": "cpu 1 1 1 0",
        "gpu=2, tasks_per_gpu=2": "gpu 1 4 4 2",
        "nvidia_gpu=1, gpu_manufacturer='nvidia'": "gpu 1 1 1 1",
        "gpu=2, nodes=2": "gpu 2 4 1 2",
        "gpu=2, nodes=2, slurm_account='x', pq_alloc='gpu'": "gpu 2 2 1 2",
        "gpu=2, nodes=2, slurm_partition='gpu'": "gpu 2 2 1 1",
        "gpu=2, tasks=2": "gpu 1 2 2 2",
        "gpu=2, tasks=2, slurm_partition='gpu'": "gpu 1 4 4 2",
        """slurm_extra="'--gres=gpu:1 --mincpus=3'" """: "gpu 1 3 3 1",
        "mem_mb=8192": "cpu 1 1 1 0",
        "mem_mb=99999, mem_mb_per_cpu=1000": "cpu 1 1 1 0",
        "cluster=1, licences=3, disk_mb=10**9": "cpu 1 1 1 0",
    }
    refused = {
        "gres='gpu:5'": "(5 needed)",
        "gpu=1, gpu_model='h100'": "gpu: no queue has h100, only a100",
        "gpu=0, gpu_model='a100'": "has a gpu_model, but gpu=0",
        "gpu=0.5": 'Give it as text: gpu="0.5"',
        "gpus_per_node=1": "gpus_per_node gets the rule no GPU",
        "gpu_manufacturer='amd'": "gpu_manufacturer gets the rule no GPU",
        "slurm_partition='accel'": "slurm_partition: no queue or worker names accel",
        "constraint='cuda'": "constraint: no queue or worker names cuda",
        "slurm_extra='-C cuda'": "slurm_extra: no queue or worker names cuda",
        "gres='nvme:10'": "gres: only an allocation can ask for --gres=nvme:10",
        "clusters='far'": "clusters: only an allocation can ask for --clusters=far",
        "mem_mb_per_cpu=3000, cpus_per_task=4": "memory",
        "mem_mib=9000": "memory",
        "slurm_extra='--wrap=x'": "slurm_extra: in --wrap=x",
        "slurm_extra='--arr 1-3'": "slurm_extra may not set --array",
        "tasks='many'": "tasks=many is not a whole number",
    }
    cases = {f"r{n}": text for n, text in enumerate([*honoured, *refused])}
    rules = (f"rule {name}:\n  resources: {text}\n  shell: ':'\n" for name, text in cases.items())
    write(pq, "Snakefile", "".join(rules))
    pq.env["SBATCH_PARTITION"] = "cpu,gpu"  # which must not win over a rule's partition
    _, said = run(pq, *SNAKEMAKE, *cases, "-k", "--precommand", REPORT, code=1)

    shares = {}
    for job in pq.json("jobs"):
        shares[cases[job["name"]]] = pq("logs", job["id"]).stdout.strip()
    assert shares == honoured
    errors = dict(re.findall(r"Error in rule (\w+):\n\s+message: (.*?)For further", said, re.S))
    assert {cases[name] for name in errors} == set(refused)
    for name, message in errors.items():
        assert refused[cases[name]] in message
    assert said.count("slurm_account: ignored --account=x") == 1
    assert "gpu_manufacturer has no effect" in said and "licences has" not in said


def test_no_default_or_group_takes_a_rule_s_gpus(pq):
    pq.start(QUEUES)
    rules = """
        rule plain:
            shell: ":"
        rule partition:
            resources: slurm_partition="gpu", gpus=2
            shell: ":"
        rule model:
            resources: gpu_model="a100"
            shell: ":"
        rule share:
            shell: ":"
        rule first:
            output: "first"
            group: "late"
            shell: ":"
        rule second:
            input: "first"
            group: "late"
            resources: gpu=lambda wildcards, input: int(open(input[0]).read())
            shell: ":"
    """
    write(pq, "Snakefile", rules)
    targets = "plain", "partition", "model", "share", "second"
    defaults = "--default-resources", "gpu=0", "gpu_model=h100", "pq_alloc=cpu"
    changes = "--set-resources", "share:gpu=0.25", "partition:gpu_model=a100"
    options = *defaults, *changes, "-k", "--precommand", REPORT
    _, said = run(pq, *SNAKEMAKE, *targets, *options, code=1)
    shares = {job["name"]: pq("logs", job["id"]).stdout.strip() for job in pq.json("jobs")}
    assert shares == {"plain": "cpu 1 1 1 0", "partition": "gpu 1 1 1 2"}
    assert "model has a gpu_model, but gpu=0" in said
    assert "rounds gpu=0.25 of share to 0" in said
    assert "gpu of second depends on a file" in said


def test_the_slurm_plugin_s_rules_on_slurm(cluster):
    rules = """
        rule all:
            input: "ranks", "cards"
        rule ranks:
            output: "ranks"
            resources: tasks=4, mpi="srun", slurm_partition="cpu", mem_mb_per_cpu=50
            shell: "{resources.mpi} -n {resources.tasks} hostname > {output}"
        rule cards:
            output: "cards"
            resources: gres="gpu:2", cpus_per_task=2, slurm_partition="gpu"
            shell: "echo $(hostname) $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES > {output}"
        rule astray:
            resources: slurm_partition="bigmem"
            shell: ":"
    """
    write(cluster, "Snakefile", rules)
    _, said = run(cluster, *SNAKEMAKE, "all", "astray", "-k", code=1)
    ranks = sorted((cluster.cwd / "ranks").read_text().split())
    assert len(ranks) == 4 and ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert re.fullmatch(r"gn\d 2 \d,\d\n", (cluster.cwd / "cards").read_text())
    assert "slurm_partition: no queue has bigmem" in said and "choose one with pq_alloc" in said


def test_a_group_has_what_its_rules_need_together(pq):
    pq.start(QUEUES)
    rules = """
        rule all:
            input: "joined", "huge"
        rule part:
            output: "part{n}"
            group: "fits"
            resources: cpus_per_task=2, gpu=1, mem_mb=20
            run:
                shell("sleep 2; echo $PQ_CPUS $CUDA_VISIBLE_DEVICES > {output}")
        rule join:
            input: "part1", "part2"
            output: "joined"
            group: "fits"
            shell: "cat {input} > {output}"
        rule huge:
            output: "huge"
            group: "unfit"
            resources: cpus_per_task=5
            shell: "touch {output}"
    """
    write(pq, "Snakefile", rules)
    _, said = run(pq, *SNAKEMAKE, "-k", code=1)
    assert re.fullmatch(r"(4 \d,\d\n){2}", (pq.cwd / "joined").read_text())
    assert "(5 needed)" in said
