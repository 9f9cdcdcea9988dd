"""What carries the samples of a config: the simulated air or a lab, and the modem over it."""

from typing import TYPE_CHECKING, Any

from otafl_hw.config.schema import Config
from phy.errors import InputError
from phy.seams.air import Air
from phy.seams.phy import Size
from phy.settings import Direction
from phy.waveform.framed import FramedPhy
from phy.waveform.modem import Modem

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
    power_dbm: dict[Direction, float] = {
        "uplink": config.uplink.power_dbm,
        "downlink": config.downlink.power_dbm,
    }
    for name, levels in air.levels.items():
        direction: Direction = "uplink" if name.startswith("ue") else "downlink"
        limited = config.uplink.alpha is None if direction == "uplink" else config.downlink.scheme != "ideal"
        if limited and power_dbm[direction] > levels.full_scale_dbm - config.ofdm.backoff_db:
            raise InputError(
                f"{direction}.power_dbm: {power_dbm[direction]:g} is above the full scale of {name} "
                f"({levels.full_scale_dbm:g} dBm) less ofdm.backoff_db"
            )
    modem = Modem(air, size_of(config), config.ofdm, config.clock, power_dbm)
    return FramedPhy(modem, size_of(config), config.ofdm, config.device)


def air_of(config: Config, scene: "Scene", channel: Any) -> Air:
    if config.backend == "sionna-waveform":
        from sim_backend.waveform.air import WaveformAir

        return WaveformAir(scene, config.impairments, config.clock, channel)
    from otafl_hw.hardware.backend import open_air

    if channel is None or not config.usrp.virtual:
        return open_air(config)
    from sim_backend.waveform.medium import Medium

    return open_air(config, Medium(scene, config.impairments, config.clock, channel))
