"""How many tasks fit on nodes that exist only in a plan."""

from pilot.model.matching import Request
from pilot.server.entities.capacity import Capacity

Nodes = list[tuple[Capacity, int]]  # each with how many nodes are like it


def pack(nodes: Nodes, request: Request, count: int, per_node: int) -> int:
    """Takes room for up to `count` tasks, a layer of one share per node at a time."""
    placed = 0
    for _ in range(per_node):
        fitting = [index for index, (free, _) in enumerate(nodes) if free.fits(request)]
        tasks = min(sum(nodes[index][1] for index in fitting) // request.nodes, count - placed)
        if not tasks:
            break
        placed += tasks
        shares = tasks * request.nodes
        for index in fitting:
            free, alike = nodes[index]
            if shares < alike:
                nodes.append((free.copy(), alike - shares))
                nodes[index] = free, shares
            free.take(request)
            shares -= alike
            if shares <= 0:
                break
    return placed
