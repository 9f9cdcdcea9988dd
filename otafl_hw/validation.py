"""The checks on a simulator's config that need its files and parts loaded."""

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.recordings.replay import replay
from otafl_hw.tasks import build_task, payload_size


def open_everything(config: Config) -> list[str]:
    """Raises InputError where a run would, and returns the link's cautions. Downloads nothing."""
    if config.backend == "replay":
        for _ in replay(config):
            pass
        return []
    with open_link(load_config(config, {"record": False})) as link:
        notes = link.describe().get("notes", [])
    if config.data.dir or config.data.name == "mnist-5k":
        build_task(config)
    else:
        payload_size(config)
    return notes
