"""The suite that Snakemake ships for executors.

Its other two classes are not run. `TestWorkflowsMinioPlayStorageBase` runs the same workflows on
an S3 server, to test storage plugins, and `TestReportBase` uses no executor but the local one.
"""

import pytest
from snakemake.common import tests as shipped


class TestWorkflows(shipped.TestWorkflowsLocalStorageBase):
    __test__ = True

    @pytest.fixture(autouse=True)
    def server(self, pq, monkeypatch):
        pq.start("queues: {here: {backend: local, cpus: 4, mem: 8G}}")
        for name in ("PQ_DIR", "PQ_HOST"):
            monkeypatch.setenv(name, pq.env[name])
        yield
        assert {job["state"] for job in pq.json("jobs")} == {"finished"}

    def get_executor(self):
        return "pq"

    def get_executor_settings(self):
        return None
