"""`snakemake --executor pq`. Snakemake finds an executor by its package's name."""

from pilot.integrations.snakemake import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
