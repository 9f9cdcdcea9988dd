"""What carries the samples of a config: the simulated air or a lab, and the modem over it."""

from typing import TYPE_CHECKING, Any

from otafl_hw.config.schema import Config
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.hardware.settings import LabSettings
from phy.errors import LinkError
from phy.seams.air import Air, roles_of
from phy.seams.phy import Size
from phy.settings import Direction, DownlinkSettings, UplinkSettings
from phy.waveform.coordinator import Coordinator
from phy.waveform.framed import FramedPhy
from phy.waveform.headroom import planned_drives
from phy.waveform.modem import check_headroom

if TYPE_CHECKING:
    from sim_backend.scene import Scene


def scene_of(config: Config) -> "Scene":
    from sim_backend.scene import Scene

    return Scene(
        config.seed,
        config.network,
        config.channel,
        config.ofdm,
        config.uplink,
        config.downlink,
        "cuda:0" if config.device == "cuda" else config.device,  # Sionna wants the index
    )


def size_of(config: Config) -> Size:
    return Size(config.network.clients, config.network.aps, config.network.antennas)


def modem_over(air: Air, config: Config) -> FramedPhy:
    size = size_of(config)
    links: dict[Direction, UplinkSettings | DownlinkSettings] = {
        "uplink": config.uplink,
        "downlink": config.downlink,
    }
    for name, role in roles_of(size.clients, size.aps, size.antennas).items():
        check_headroom(name, planned_drives(role.sends, links[role.sends]), config.ofdm, air.levels[name])
    power_dbm = {direction: link.power_dbm for direction, link in links.items()}
    return FramedPhy(
        Coordinator(air, size, config.ofdm, config.clock, power_dbm), size, config.ofdm, config.device
    )


def air_of(config: Config, scene: "Scene", channel: Any) -> Air:
    if config.backend == "sionna-waveform":
        from sim_backend.waveform.air import WaveformAir

        return WaveformAir(scene, config.impairments, config.clock, channel)
    return open_ready_lab(config, scene, channel)


def open_lab(config: Config, scene: "Scene | None" = None, channel: Any = None) -> Controller:
    """The lab, with those of its radios ready that can be. The others are in its `faults`."""
    settings = LabSettings.of(config)
    if config.usrp.virtual:
        from otafl_hw.virtual_lab.lab import VirtualLab
        from sim_backend.waveform.medium import Medium

        medium = Medium(scene or scene_of(config), config.impairments, config.clock, channel)
        lab: Controller = VirtualLab(settings, medium)
    else:
        lab = Controller(settings)
    try:
        lab.join()
    except BaseException:
        lab.close()
        raise
    return lab


def open_ready_lab(config: Config, scene: "Scene | None" = None, channel: Any = None) -> Controller:
    """The lab with all its radios ready, or one error that names every radio at fault."""
    lab = open_lab(config, scene, channel)
    if faults := lab.faults:
        lab.close()
        lines = [f"  {name:<5} {fault.message}" for name, fault in faults.items()]
        raise LinkError("\n".join([f"{len(faults)} of {len(lab.levels)} radios are not ready", *lines]))
    return lab
