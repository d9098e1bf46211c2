from tests.cli.conftest import _server_with_worker, shared

__all__ = ["_server_with_worker", "shared"]
