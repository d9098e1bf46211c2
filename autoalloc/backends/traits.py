"""`PartitionTraits`, apart from `system`, since each submit of a batch script imports it."""

from typing import NamedTuple


class PartitionTraits(NamedTuple):
    """What decides how much a batch script gets in a partition."""

    whole_nodes: bool  # every job gets its nodes to itself
    cores: int  # of its largest node
    threads: int  # how many of the system's CPUs a core counts as, on all of its nodes
