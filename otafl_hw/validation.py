"""The checks on a simulator's config that need its files and parts loaded."""

import math
from contextlib import suppress

from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import open_link
from otafl_hw.measure import run_trials
from otafl_hw.recordings.replay import replay
from otafl_hw.rehearsal import rehearse_codecs
from otafl_hw.tasks import build_task, make_scheduler, payload_shapes
from phy.errors import LinkError


def open_everything(config: Config) -> list[str]:
    """Raises InputError where a run would, and returns the link's cautions. Downloads nothing."""
    if config.backend == "replay":
        for _ in replay(config):
            pass
        return []
    if config.data.dir or config.data.name == "mnist-5k":
        shapes = build_task(config).learner.payload.shapes
    else:
        shapes = payload_shapes(config)
    rehearse_codecs(config, shapes)
    with open_link(load_config(config, {"record": False})) as link:
        if config.channel.round_interval_s:  # only a round shows whether the link's time fits in it
            link.shapes, size = shapes, sum(map(math.prod, shapes))
            with suppress(LinkError):  # the run's own updates may fare better
                next(run_trials(link, 1, size, scheduler=make_scheduler(config)))
        return link.describe().get("notes", [])
