"""`backend: usrp`."""

from typing import TYPE_CHECKING

from otafl_hw.hardware.control.controller import Controller
from otafl_hw.virtual_lab.lab import VirtualLab
from phy.errors import LinkError

if TYPE_CHECKING:
    from otafl_hw.config.schema import Config
    from sim_backend.waveform.medium import Medium


def open_lab(config: "Config", medium: "Medium | None" = None) -> Controller:
    """The lab, with those of its radios ready that can be. The others are in its `faults`."""
    lab = VirtualLab(config, medium) if config.usrp.virtual else Controller(config)
    try:
        lab.join()
    except BaseException:
        lab.close()
        raise
    return lab


def open_air(config: "Config", medium: "Medium | None" = None) -> Controller:
    """The lab with all its radios ready, or one error that names every radio at fault."""
    lab = open_lab(config, medium)
    if faults := lab.faults:
        lab.close()
        lines = [f"  {name:<5} {fault.message}" for name, fault in faults.items()]
        raise LinkError("\n".join([f"{len(faults)} of {len(lab.levels)} radios are not ready", *lines]))
    return lab
