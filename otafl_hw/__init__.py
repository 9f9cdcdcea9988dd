"""Over-the-air federated learning, in simulation and on radios.

Names load on first use, so that the command line and the radio node start without torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Config": "otafl_hw.config.schema",
    "load_config": "otafl_hw.config.load",
    "InputError": "phy.errors",
    "LinkError": "phy.errors",
    "design_beams": "phy.beams",
    "MrcUplink": "phy.theory.bounds",
    "mrc_error_bound": "phy.theory.bounds",
    "mrc_distance_bound": "phy.theory.bounds",
    "mrc_distance_floor": "phy.theory.bounds",
    "mrc_loss_bound": "phy.theory.bounds",
    "beamforming_loss_bound": "phy.theory.bounds",
    "open_link": "otafl_hw.links",
    "measure_link": "otafl_hw.measure",
    "replay": "otafl_hw.recordings.replay",
    "Scheme": "phy.schemes.base",
    "Outcome": "phy.schemes.base",
    "Transfer": "phy.schemes.transfer",
    "Transmission": "phy.seams.phy",
    "Chunk": "phy.seams.phy",
    "check_conformance": "otafl_hw.conformance",
    "run": "otafl_hw.experiment",
    "Run": "otafl_hw.runs.record",
    "load_run": "otafl_hw.runs.record",
    "sweep": "otafl_hw.studies.sweeping",
    "load_results": "otafl_hw.reports.results",
    "report": "otafl_hw.reports.compare",
    "Scheduler": "fl.schedulers",
    "Paths": "sim_backend.channels.paths",
    "ChannelModel": "sim_backend.channels.paths",
    "save_channel": "sim_backend.channels.files",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'otafl_hw' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
