"""The core of the Slurm cluster's tests, with only the backend changed."""

from tests.cluster.test_allocator import (
    test_a_checkpointing_task_finishes_across_two_allocations,
    test_a_ten_step_chain_buys_one_allocation,
    test_cancelling_all_work_empties_a_stuck_queue,
    test_init_after_a_refusal_writes_a_file_that_runs_a_gpu_task,
)
from tests.cluster.test_each_rank import (
    libraries,
    test_mpi4py_gets_its_own_launcher_and_a_failure_names_its_rank,
)
from tests.cluster.test_recovery import test_an_mpi_task_never_notices_that_the_server_was_killed
from tests.cluster.test_routing import (
    test_one_mpi_world_spans_the_gpu_nodes_and_slurm_s_queue_empties,
    test_small_and_wide_tasks_each_keep_to_their_own_queue,
)

__all__ = [
    "libraries",
    "test_a_checkpointing_task_finishes_across_two_allocations",
    "test_a_ten_step_chain_buys_one_allocation",
    "test_an_mpi_task_never_notices_that_the_server_was_killed",
    "test_cancelling_all_work_empties_a_stuck_queue",
    "test_init_after_a_refusal_writes_a_file_that_runs_a_gpu_task",
    "test_mpi4py_gets_its_own_launcher_and_a_failure_names_its_rank",
    "test_one_mpi_world_spans_the_gpu_nodes_and_slurm_s_queue_empties",
    "test_small_and_wide_tasks_each_keep_to_their_own_queue",
]
