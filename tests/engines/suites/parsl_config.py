"""The configuration under which Parsl's own tests run."""

import parsl

from pilot.integrations.parsl import PqExecutor


def fresh_config():
    return parsl.Config(executors=[PqExecutor()], usage_tracking=0)
