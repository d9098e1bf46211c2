"""`hydra/launcher=pq`. Hydra takes only classes that are defined in `hydra_plugins`."""

from hydra.core.config_store import ConfigStore

from pilot.integrations import hydra as integration


class PqLauncher(integration.TaskLauncher):
    pass


ConfigStore.instance().store(
    group="hydra/launcher", name="pq", node=integration.LauncherOptions, provider="pq"
)
