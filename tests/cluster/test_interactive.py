"""`pq run --pty` and `pq exec` in a task of two nodes."""

from tests.cli.console import Console
from tests.cluster import mpi


def test_a_shell_launches_on_both_nodes_and_exec_reaches_each(pq):
    mpi.start(pq, "partition: cpu, nodes: 2, cpus: 2")
    console = Console(pq, "run", "--nodes", 2, "--tmpdir", "--pty", "bash", "--norc")
    first, hosts = console.ask("hostname; echo $PQ_NODES").split()
    hosts = hosts.split(",")
    assert (first, len(set(hosts))) == (hosts[0], 2)
    for launcher in ("srun", "mpirun.openmpi", "mpiexec.mpich"):
        assert set(console.ask(f"{launcher} hostname 2>/dev/null").split()) == set(hosts)
        assert set(pq("exec", 1, launcher, "hostname").stdout.split()) == set(hosts)

    script = 'test -d "$TMPDIR" && echo $(hostname) $PQ_NODE_RANK'
    assert pq("exec", 1, "--node", 1, "--", "sh", "-c", script).stdout == f"{hosts[1]} 1\n"
    assert pq("exec", 1, "mpirun.openmpi", "-H", "login", "true", code=None).returncode
    visitor = Console(pq, "exec", 1, "--node", 1)
    assert visitor.ask("hostname") == hosts[1]

    console.type("exit 4\r")
    console.finish(4)
    assert "cut short" in visitor.finish(1)
    assert pq.task(1)["exit_code"] == 4
