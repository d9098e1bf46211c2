"""Tensors in calls with a key. Their pickles hold addresses."""

from tests.keyed_values import assert_equal_until_changed

PROGRAM = """
import torch
torch.manual_seed(N)
net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.LSTM(2, 2))
weights, copy = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))
values = dict(
    net=net,
    optimiser=torch.optim.Adam(net.parameters()),
    half=torch.ones(3, dtype=torch.bfloat16) * N,
    dtype=torch.zeros(2, dtype=[torch.int32, torch.float32][N - 1]),
    view=torch.arange(9.0)[N:][:3],
    sparse=(torch.eye(3) * N).to_sparse(),
    tied=[weights, weights if N == 1 else copy],
)
"""


def test_tensors_count_by_their_contents():
    assert_equal_until_changed(PROGRAM)
