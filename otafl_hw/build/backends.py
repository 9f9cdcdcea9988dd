"""Builds a config's sample-level backend: the simulated air or a lab of radios, and the modem over it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from otafl_hw.config.schema import Config
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.hardware.control.processes import local_nodes
from otafl_hw.hardware.settings import LabSettings
from phy.errors import LinkError, with_faults
from phy.seams.air import Air, roles_of
from phy.seams.phy import Size
from phy.settings import Direction, DownlinkSettings, Hosts, UplinkSettings
from phy.waveform.coordinator import Coordinator
from phy.waveform.framed import FramedPhy
from phy.waveform.headroom import planned_drives
from phy.waveform.hosted import ModemHost
from phy.waveform.modem import check_headroom
from phy.waveform.ranging import Ranging, range_radios
from phy.waveform.timing import TimingBudget

if TYPE_CHECKING:
    from sim_backend.scene import Scene


def scene_of(config: Config) -> "Scene":
    """The simulator's `Scene`, gathered from the config's sections."""
    from sim_backend.scene import Scene

    return Scene(
        config.seed,
        config.network.on_air(),
        config.channel,
        config.ofdm,
        config.uplink,
        config.downlink,
        "cuda:0" if config.device == "cuda" else config.device,  # Sionna wants the index
    )


def size_of(config: Config) -> Size:
    """The numbers of transmitters, APs and antennas that the radio code works with."""
    return Size(config.network.transmitters, config.network.aps, config.network.antennas)


def timing_budget_of(config: Config) -> TimingBudget:
    """The latencies and phase noise by which bursts are planned. On radios too, `impairments` gives the latter."""
    hosts, lead_s = _latencies(config)
    round_trip_s = hosts.planning_s + 2 * hosts.message_s + lead_s
    if not config.sample_level:
        return TimingBudget(round_trip_s=round_trip_s)
    radios = config.impairments
    # A mixer's image is a quarter of its squared errors, whose mean square is a third of their bounds'.
    image = ((radios.iq_gain_db * math.log(10) / 20) ** 2 + math.radians(radios.iq_phase_deg) ** 2) / 12
    timing = TimingBudget(
        hosts.turnaround_s, round_trip_s, hosts is config.hosts, distortion=2 * image * radios.enabled
    )
    if config.clock == "shared":
        return timing
    if config.backend == "usrp":
        timing = replace(timing, duplex=any(each.duplex for each in LabSettings.of(config).devices.values()))
    figures = radios.model_copy(update={"enabled": True}).oscillator(config.clock, config.ofdm.carrier_hz)
    phase_walk = math.radians(figures.phase_walk_deg_sqrt_s) ** 2
    return replace(
        timing, phase_walk=phase_walk, frequency_walk=(2 * math.pi * figures.frequency_walk_hz_sqrt_s) ** 2
    )


def _latencies(config: Config) -> tuple[Hosts, float]:
    """The hosts' latencies and the lead time. In a simulator, `impairments.gap_s` replaces them if it is set."""
    if config.backend == "usrp" or (gap_s := config.impairments.gap_s) is None:
        return config.hosts, config.usrp.lead_time_s
    turnaround_s = min(config.hosts.turnaround_s, gap_s / 2)
    if config.sample_level:  # an order must be ahead on every radio's own clock
        offset_s = config.impairments.oscillator(config.clock, config.ofdm.carrier_hz).clock_offset_s
        gap_s = max(gap_s, turnaround_s + 2 * offset_s)
    instant = Hosts.model_construct(
        turnaround_s=turnaround_s,
        planning_s=0,
        message_s=0,
        network_bits_s=math.inf,
        processing_samples_s=math.inf,
    )
    return instant, gap_s


def modem_over(
    air: Air, config: Config, ranging: Ranging, hosts: Mapping[str, ModemHost] | None = None
) -> FramedPhy:
    """The `Phy` that sends OFDM frames over `air`.

    hosts: one for every client, by radio name, if the clients' modems run on their own hosts.
    """
    coordinator = _coordinator(air, config, hosts)
    coordinator.correct(ranging.advances, ranging.notes)
    return FramedPhy(coordinator, size_of(config), config.ofdm, timing_budget_of(config), config.device)


def ranging_over(air: Air, config: Config, downlink: bool = False) -> Ranging:
    """Probe the clients' radios, and the APs if they will send. downlink: probe the APs in any case."""
    size = size_of(config)
    directions: list[Direction] = ["uplink", "downlink"] if downlink or config.aps_send else ["uplink"]
    roles = roles_of(size.clients, size.aps, size.antennas)
    return range_radios(_coordinator(air, config), roles, config.ofdm, config.clock, directions)


def _coordinator(air: Air, config: Config, hosts: Mapping[str, ModemHost] | None = None) -> Coordinator:
    """A coordinator with a modem for each radio. Raises `InputError` if the configured powers would clip."""
    size = size_of(config)
    links: dict[Direction, UplinkSettings | DownlinkSettings] = {
        "uplink": config.uplink,
        "downlink": config.downlink,
    }
    for name, role in roles_of(size.clients, size.aps, size.antennas).items():
        check_headroom(name, planned_drives(role.sends, links[role.sends]), config.ofdm, air.levels[name])
    power_dbm = {direction: link.power_dbm for direction, link in links.items()}
    return Coordinator(air, size, config.ofdm, config.clock, power_dbm, timing_budget_of(config), hosts)


def air_of(config: Config, scene: "Scene", channel: Any) -> Air:
    """The `Air` of the config's backend: the waveform simulator, or a lab with all its radios ready."""
    if config.backend == "sionna-waveform":
        from sim_backend.waveform.air import WaveformAir

        return WaveformAir(scene, config.impairments, config.clock, *_latencies(config), channel)
    return open_ready_lab(config, scene, channel)


def open_lab(
    config: Config, scene: "Scene | None" = None, channel: Any = None, clients: Any = None
) -> Controller:
    """Connect to the lab, and open its radios. Those that cannot be opened are in its `faults`.

    clients: by device, the files of the edge clients that the lab is to start beside its own nodes.
    """
    settings = LabSettings.of(config)
    if config.usrp.virtual:
        from otafl_hw.virtual_lab.lab import VirtualLab, medium_for

        medium = medium_for(settings, scene or scene_of(config), config.impairments, channel)
        lab: Controller = VirtualLab(settings, medium, clients)
    else:
        lab = Controller(settings, nodes=local_nodes(settings, clients or {}))
    try:
        lab.join()
    except BaseException:
        lab.close()
        raise
    return lab


def open_ready_lab(
    config: Config, scene: "Scene | None" = None, channel: Any = None, clients: Any = None
) -> Controller:
    """The lab with all its radios ready, or one error that names every radio at fault."""
    lab = open_lab(config, scene, channel, clients)
    if faults := lab.faults:
        lab.close()
        devices = lab.settings.devices
        reasons = {
            ", ".join(devices[name].roles): fault.message for name, fault in faults.items() if name in devices
        }
        raise LinkError(with_faults(f"{len(faults)} of {len(lab.levels)} radios are not ready", reasons))
    return lab
