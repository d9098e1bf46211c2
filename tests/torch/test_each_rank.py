"""Functions that use torch.distributed in every rank. `make test-torch` runs these."""

import sys
import textwrap

from tests.torch.test_torchrun import QUEUES

PROGRAM = """
    import os, pilot, pytest, torch, torch.distributed as dist
    from torch import default_generator

    def train(trouble=None):
        dist.init_process_group("gloo")
        try:
            if trouble and dist.get_rank() == 2:
                trouble()
            total = torch.tensor([dist.get_rank()])
            dist.all_reduce(total)
            gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
            return dist.get_rank(), total.item(), (os.uname().nodename, gpu)
        finally:
            dist.destroy_process_group()  # which fails the others before this rank has raised

    with pilot.Client().executor(nodes=2, gpus=2, each_rank=True) as pool:
        for env in {}, {"PQ_MPI_LAUNCHER": "none"}:
            ranks = pool.options(env=env)
            numbers, totals, gpus = zip(*ranks.submit(train).result())
            assert (numbers, totals, len(set(gpus))) == ((0, 1, 2, 3), (6,) * 4, 4)
            error = ranks.submit(train, lambda: 1 / 0).exception()
            assert type(error) is ZeroDivisionError and "in rank 2 on" in str(error.__cause__)
            with pytest.raises(pilot.CallFailed, match="rank 2 on gn. was killed by SIGKILL"):
                ranks.submit(train, lambda: os.kill(os.getpid(), 9)).result()
        draws = pool.submit(lambda: torch.rand(1, generator=default_generator).item()).result()
        assert len(set(draws)) == 4
"""


def test_ranks_all_reduce_and_a_failure_is_told_from_its_echoes(pq):
    pq.start(QUEUES % 2)
    pq.run_program(sys.executable, "-c", textwrap.dedent(PROGRAM), timeout=280)
