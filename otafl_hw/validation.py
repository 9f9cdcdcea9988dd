"""The checks on a simulator's config that need its files and parts loaded."""

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.recordings.replay import replay
from otafl_hw.tasks import build_task, payload_size


def open_everything(config: Config) -> None:
    """Raises InputError where a run would. Downloads nothing."""
    if config.backend == "replay":
        for _ in replay(config):
            pass
        return
    open_link(load_config(config, {"record": False})).close()
    if config.data.dir or config.data.name == "mnist-5k":
        build_task(config)
    else:
        payload_size(config)
