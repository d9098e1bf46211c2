from tests.cluster.conftest import lab, pq

__all__ = ["lab", "pq"]
