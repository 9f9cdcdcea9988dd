"""Checks for combinations of config keys that cannot work. `load_config` runs them on every config."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fl.settings import CODECS
from otafl_hw.config.schema import Config
from otafl_hw.hardware import rules as hardware
from otafl_hw.storage.reading import suggestion
from phy.schemes import DOWNLINKS, SCHEMES
from phy.settings import MAX_FRAMED_INPUTS, Direction
from phy.waveform.headroom import headroom_problems, planned_drives
from sim_backend import limits

MAX_CORRELATION_ENTRIES = 10**8


@dataclass(frozen=True)
class Declared:
    """A scheme's class attributes, such as `sounds`, looked up by the scheme's name in a config.

    The class, and torch with it, is imported only when an attribute is read. For a user's scheme every attribute is
    None, which means not known yet.
    """

    name: str
    registry: Mapping[str, str]

    @property
    def built_in(self) -> bool:
        return self.name in self.registry

    def __getattr__(self, attribute: str) -> bool | None:
        return getattr(pkgutil.resolve_name(self.registry[self.name]), attribute) if self.built_in else None


def problems(config: Config) -> list[str]:
    """A message for each impossible combination of keys. Schemes are asked last, since that may import torch."""
    if config.backend == "replay":
        return list(_replay(config))
    found = [*_network(config), *_schemes(config), *_waveform(config)]
    if config.backend == "usrp":
        found += hardware.problems(config)
    if not found and config.simulated:
        network = config.network.on_air()
        found += limits.problems(
            network, config.channel, config.ofdm, config.impairments, config.sample_level, config.clock
        )
    return found or unmet_needs(
        config, Declared(config.uplink.scheme, SCHEMES), Declared(config.downlink.scheme, DOWNLINKS)
    )


def unmet_needs(config: Config, uplink: Any, downlink: Any) -> list[str]:
    """A message for each need of the uplink and downlink schemes that the config does not meet.

    uplink, downlink: the scheme objects, or their `Declared`. An attribute that is None is not known, and refuses
    nothing. Each is read only once the config has made it matter.
    """
    found, channel, joint = [], config.channel, config.beams.design == "joint"
    beamless = joint and downlink.exact is not False and uplink.oracle is not False
    if joint and not beamless and False in (uplink.steers, downlink.steers):
        found.append(
            "beams.design: `joint` needs both links to steer, as uplink.scheme: aligned and "
            "downlink.scheme: multicast do"
        )
    if (too_loud := list(_over_full_scale(config, "downlink"))) and downlink.exact is False:
        found += too_loud
    shares_radios = config.network.transmitters < config.network.clients
    if shares_radios and uplink.linear is False and not uplink.averages:
        found.append(
            "network.client_radios: a radio sends the weighted sum of its clients, but uplink.scheme is not linear "
            "in their values, and needs each client's own signal. Set it to null, or choose a linear scheme "
            "(for a vote, with the codec `sign`). A scheme of your own that estimates the mean may declare "
            "`averages = True`"
        )
    if config.beams.design == "reciprocal" and (uplink.steers or downlink.steers):
        found += _reciprocity(config)
    if config.framed:
        return found + list(_too_many_pilots(config, uplink))
    if config.uplink.csi == "additive" and uplink.needs_mmse_csi:
        found.append(
            f"uplink.csi: `additive` estimates would shrink the weights under `{config.uplink.scheme}`; use `mmse`"
        )
    if channel.coherence_symbols == 1 and ((up := uplink.sounds and not uplink.oracle) or downlink.sounds):
        found.append(
            f"channel.coherence_symbols: `{(config.uplink if up else config.downlink).scheme}` needs transmit "
            "CSI, which a channel that changes every symbol cannot give; raise it, or set it to null"
        )
    elif channel.coherence_symbols and joint and uplink.steers:
        found.append("channel.coherence_symbols: `joint` is designed once a round, so this must be null")
    return found


def _too_many_pilots(config: Config, uplink: Any) -> Iterator[str]:
    """Refuse more clients at once than a frame has pilots for, under a built-in scheme that gives each its own."""
    network, scheme = config.network, config.uplink.scheme
    together = min(network.transmitters, config.training.participants or network.transmitters)
    # The number of pilots under each scheme that can share them. None is one for each client.
    shared = {"mrc": network.pilots or 1, "paper-mrc": network.pilots, "local-mmse": network.pilots}
    if min(together, shared.get(scheme) or together) <= MAX_FRAMED_INPUTS:
        return
    if config.beams.design == "reciprocal" and uplink.steers:
        return
    if not uplink.oracle and (uplink.sounds or scheme in shared):
        yield (
            f"network: a frame has pilots for at most {MAX_FRAMED_INPUTS} clients, and `{scheme}` needs one for "
            "each: use `mrc` with network.pilots unset, or `aligned` with beams.design: reciprocal"
        )


def _reciprocity(config: Config) -> Iterator[str]:
    if not config.framed:
        yield "beams.design: `reciprocal` needs frames, which the Rayleigh model lacks: set channel.model: taps"
    if config.simulated and not config.channel.reciprocal:
        yield "beams.design: `reciprocal` needs a channel that is the same both ways: set channel.reciprocal: true"


def unread_folder(config: Config) -> list[str]:
    """A message if `data.dir` is set although the data set would not read it."""
    data = config.data
    if data.dir is None or data.reads_folder or config.backend == "replay":
        return []
    remedy = "pass it in data.options" if ":" in data.name else "set data.name: mnist for the full set"
    return [f"data.dir: `{data.name}` would not read {data.dir}; {remedy}, or set data.dir: null"]


def _unknown(key: str, name: str, known: tuple[str, ...]) -> Iterator[str]:
    if name not in known and ":" not in name:
        yield f"{key}: unknown name {name!r}; {suggestion(name, known)}"


def _replay(config: Config) -> Iterator[str]:
    if not config.replay.dir:
        yield "replay.dir: `backend: replay` needs the folder of a recorded run"
    if name := config.replay.combiner:
        yield from _unknown("replay.combiner", name, tuple(SCHEMES))
        combiner = Declared(name, SCHEMES)
        if config.replay.dir and (combiner.sounds or combiner.oracle):
            yield f"replay.combiner: `{name}` needs its own transmitters; choose a receiver, such as `mmse`"


def _network(config: Config) -> Iterator[str]:
    network = config.network
    wraps = network.wrap and config.channel.model != "scene"
    if network.transmitters * network.aps * network.antennas**2 > MAX_CORRELATION_ENTRIES:
        yield f"network: clients x aps x antennas^2 is over the limit of {MAX_CORRELATION_ENTRIES:,}"
    for key, positions, count in (
        ("client_positions_m", network.client_positions_m, network.transmitters),
        ("ap_positions_m", network.ap_positions_m, network.aps),
    ):
        if positions is None:
            continue
        if len(positions) != count:
            yield f"network.{key}: {len(positions)} positions for {count} radios"
        elif wraps and any(max(axis) - min(axis) > network.side_m for axis in zip(*positions, strict=False)):
            yield f"network.{key}: wider than the square; raise network.side_m, or set network.wrap: false"
    if network.ring_m:
        if not 0 <= network.ring_m[0] <= network.ring_m[1]:
            yield "network.ring_m: should be [nearest, farthest], from 0 up"
        elif wraps and network.ring_m[1] > network.side_m / 2:
            yield "network.ring_m: reaches past the square; raise network.side_m, or set network.wrap: false"
    if network.client_gain_db and network.client_gain_db[0] > network.client_gain_db[1]:
        yield "network.client_gain_db: should be [lowest, highest]"
    for key, asked in (
        ("training.participants", config.training.participants),
        ("faults.min_clients", config.faults.min_clients),
        ("network.client_radios", network.client_radios),
    ):
        if asked and asked > network.clients:
            yield f"{key}: {asked} is more than network.clients ({network.clients})"
    if config.at_edge and network.transmitters < network.clients:
        yield (
            "network.client_radios: an edge client keeps its update on its own host, so it cannot share a radio; "
            "set it to null, or edge.enabled: false"
        )


def _schemes(config: Config) -> Iterator[str]:
    channel = config.channel
    yield from _unknown("uplink.scheme", config.uplink.scheme, tuple(SCHEMES))
    yield from _unknown("downlink.scheme", config.downlink.scheme, tuple(DOWNLINKS))
    for place, codec in enumerate(config.uplink.codecs):
        yield from _unknown(f"uplink.codecs.{place}.name", codec.name, tuple(CODECS))
    if config.ofdm.tones == "model" and channel.snr_db is not None:
        yield "channel.snr_db: needs a number in ofdm.tones"
    if config.framed:
        return
    if channel.speed_m_s:
        yield "channel.speed_m_s: `rayleigh` on `sionna` has no time in it until you set channel.round_interval_s"
    if channel.reciprocal and config.ofdm.downlink_tones and channel.coherence_tones:
        yield "channel.reciprocal: with ofdm.downlink_tones, it needs channel.coherence_tones: null"


def _waveform(config: Config) -> Iterator[str]:
    ofdm, network = config.ofdm, config.network.on_air()
    if config.record and not config.sample_level:
        yield "record: `backend: sionna` has no samples; use sionna-waveform or usrp"
    if not config.framed:
        return
    where = (
        f"`backend: {config.backend}`" if config.sample_level else f"`channel.model: {config.channel.model}`"
    )
    if not config.sample_level and config.channel.model == "rayleigh":
        where = "a channel with `channel.round_interval_s`"
    if network.aps * network.antennas > MAX_FRAMED_INPUTS:
        yield f"network: on {where}, a frame has pilots for at most {MAX_FRAMED_INPUTS} AP antennas"
    if ofdm.dc_tones % 2 == 0:
        yield "ofdm.dc_tones: should be odd"
    if ofdm.tones == "model" or ofdm.tones % 2 or not 8 <= ofdm.tones < ofdm.fft_size - ofdm.dc_tones + 1:
        yield f"ofdm.tones: {where} needs an even number from 8 to fft_size - dc_tones, not {ofdm.tones}"
    if not 1 <= ofdm.cyclic_prefix <= ofdm.fft_size // 2:
        yield f"ofdm.cyclic_prefix: {where} needs 1 to half of fft_size"
    if ofdm.downlink_tones:
        yield f"ofdm.downlink_tones: {where} uses the same subcarriers on both links; set it to null"
    for key, csi in (("uplink.csi", config.uplink.csi), ("downlink.csi", config.downlink.csi)):
        if csi == "additive" or (csi == "perfect" and config.sample_level):
            yield f"{key}: `{csi}` is not possible on {where}, which estimates from pilots; use `mmse`"
    yield from _over_full_scale(config, "uplink")


def _over_full_scale(config: Config, link: Direction) -> Iterator[str]:
    if config.sample_level and config.simulated:
        drives = planned_drives(link, getattr(config, link))
        full_scale_dbm = config.impairments.full_scale_dbm
        yield from headroom_problems(drives, config.ofdm, full_scale_dbm, "impairments.full_scale_dbm")
