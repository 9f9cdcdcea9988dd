"""Combinations of keys that cannot work."""

from collections.abc import Iterator

from otafl_hw.config.schema import Config
from otafl_hw.hardware import settings as hardware
from otafl_hw.storage.reading import suggestion
from phy.schemes import COMBINERS, SCHEMES, TRANSMIT_CSI
from phy.settings import PILOT_BACKOFF_DB
from sim_backend import limits

MAX_CORRELATION_ENTRIES = 10**8
MAX_FRAMED_INPUTS = 512


def problems(config: Config) -> list[str]:
    if config.backend == "replay":
        return list(_replay(config))
    found = [*_network(config), *_schemes(config), *_waveform(config)]
    if config.backend == "usrp":
        found += hardware.problems(config)
    if not found and (config.backend != "usrp" or config.usrp.virtual):
        found += limits.problems(
            config.network, config.channel, config.ofdm, config.impairments, config.sample_level, config.clock
        )
    return found


def _unknown(key: str, name: str, known: tuple[str, ...]) -> Iterator[str]:
    if name not in known and ":" not in name:
        yield f"{key}: unknown name {name!r}; {suggestion(name, known)}"


def _replay(config: Config) -> Iterator[str]:
    if not config.replay.dir:
        yield "replay.dir: `backend: replay` needs the folder of a recorded run"
    if config.replay.combiner:
        yield from _unknown("replay.combiner", config.replay.combiner, COMBINERS)


def _network(config: Config) -> Iterator[str]:
    network = config.network
    if network.clients * network.aps * network.antennas**2 > MAX_CORRELATION_ENTRIES:
        yield f"network: clients x aps x antennas^2 is over the limit of {MAX_CORRELATION_ENTRIES:,}"
    for key, positions, count in (
        ("client_positions_m", network.client_positions_m, network.clients),
        ("ap_positions_m", network.ap_positions_m, network.aps),
    ):
        if positions is None:
            continue
        if len(positions) != count:
            yield f"network.{key}: {len(positions)} positions for {count} radios"
        elif network.wrap and any(
            max(axis) - min(axis) > network.side_m for axis in zip(*positions, strict=True)
        ):
            yield f"network.{key}: wider than the square; raise network.side_m, or set network.wrap: false"
    if network.ring_m:
        if not 0 <= network.ring_m[0] <= network.ring_m[1]:
            yield "network.ring_m: should be [nearest, farthest], from 0 up"
        elif network.wrap and network.ring_m[1] > network.side_m / 2:
            yield "network.ring_m: reaches past the square; raise network.side_m, or set network.wrap: false"
    if network.client_gain_db and network.client_gain_db[0] > network.client_gain_db[1]:
        yield "network.client_gain_db: should be [lowest, highest]"
    for key, asked in (
        ("training.participants", config.training.participants),
        ("faults.min_clients", config.faults.min_clients),
    ):
        if asked and asked > network.clients:
            yield f"{key}: {asked} is more than network.clients ({network.clients})"


def _schemes(config: Config) -> Iterator[str]:
    uplink, downlink, channel = config.uplink, config.downlink, config.channel
    yield from _unknown("uplink.scheme", uplink.scheme, tuple(SCHEMES))
    beamless_or_both = (("ideal", "ideal"), ("aligned", "multicast"))
    if config.beams.design == "joint" and (uplink.scheme, downlink.scheme) not in beamless_or_both:
        yield "beams.design: `joint` needs uplink.scheme: aligned and downlink.scheme: multicast"
    if config.ofdm.tones == "model" and channel.snr_db is not None:
        yield "channel.snr_db: needs a number in ofdm.tones"
    if _framed(config):
        return
    trusts_estimates = uplink.scheme not in ("ideal", "paper-mrc") and (
        uplink.scheme != "mrc" or channel.static
    )
    if uplink.csi == "additive" and uplink.scheme in SCHEMES and trusts_estimates:
        yield f"uplink.csi: `additive` estimates would shrink the weights under `{uplink.scheme}`; use `mmse`"
    if channel.speed_m_s:
        yield "channel.speed_m_s: `rayleigh` on `sionna` changes by channel.coherence_symbols; or use `taps`"
    if channel.coherence_symbols == 1 and (uplink.scheme in TRANSMIT_CSI or downlink.scheme == "multicast"):
        name = uplink.scheme if uplink.scheme in TRANSMIT_CSI else downlink.scheme
        yield (
            f"channel.coherence_symbols: `{name}` needs transmit CSI, which a channel that changes every "
            "symbol cannot give; raise it, or set it to null"
        )
    elif channel.coherence_symbols and config.beams.design == "joint":
        yield "channel.coherence_symbols: `joint` is designed once a round, so this must be null"
    if channel.reciprocal and config.ofdm.downlink_tones and channel.coherence_tones:
        yield "channel.reciprocal: with ofdm.downlink_tones, it needs channel.coherence_tones: null"


def _framed(config: Config) -> bool:
    """Whether pilots and estimates come from a frame, as on radios, and not from known statistics."""
    return config.sample_level or config.channel.model != "rayleigh"


def _waveform(config: Config) -> Iterator[str]:
    ofdm, network = config.ofdm, config.network
    if config.record and not config.sample_level:
        yield "record: `backend: sionna` has no samples; use sionna-waveform or usrp"
    if not _framed(config):
        return
    where = (
        f"`backend: {config.backend}`" if config.sample_level else f"`channel.model: {config.channel.model}`"
    )
    if max(network.clients, network.aps * network.antennas) > MAX_FRAMED_INPUTS:
        yield f"network: on {where}, a frame has pilots for at most {MAX_FRAMED_INPUTS} clients, or AP antennas"
    if ofdm.dc_tones % 2 == 0:
        yield "ofdm.dc_tones: should be odd"
    if ofdm.tones == "model" or ofdm.tones % 2 or not 8 <= ofdm.tones < ofdm.fft_size - ofdm.dc_tones + 1:
        yield f"ofdm.tones: {where} needs an even number from 8 to fft_size - dc_tones, not {ofdm.tones}"
    if not 1 <= ofdm.cyclic_prefix <= ofdm.fft_size // 2:
        yield f"ofdm.cyclic_prefix: {where} needs 1 to half of fft_size"
    if ofdm.downlink_tones:
        yield f"ofdm.downlink_tones: {where} uses the same subcarriers on both links; set it to null"
    if network.pilots and network.pilots < network.clients:
        yield f"network.pilots: on {where}, shared pilots would hide a missing client; set it to null"
    for key, csi in (("uplink.csi", config.uplink.csi), ("downlink.csi", config.downlink.csi)):
        if csi == "additive" or (csi == "perfect" and config.sample_level):
            yield f"{key}: `{csi}` is not possible on {where}, which estimates from pilots; use `mmse`"
    if config.backend == "sionna-waveform" or (config.backend == "usrp" and config.usrp.virtual):
        highest_dbm = config.impairments.full_scale_dbm - ofdm.backoff_db
        powers = {"uplink": config.uplink.power_dbm if config.uplink.alpha is None else highest_dbm}
        if config.downlink.scheme != "ideal":
            powers["downlink"] = config.downlink.power_dbm
        for link, power_dbm in powers.items():
            section = getattr(config, link)
            boosted = link == "downlink" or (section.alpha is None and section.pilot_power_dbm is None)
            if (
                boosted
                and power_dbm + section.pilot_boost_db > highest_dbm + ofdm.backoff_db - PILOT_BACKOFF_DB
            ):
                yield f"{link}.pilot_boost_db: pilots must stay {PILOT_BACKOFF_DB} dB under impairments.full_scale_dbm"
            if power_dbm > highest_dbm:
                yield (
                    f"{link}.power_dbm: {power_dbm:g} is above impairments.full_scale_dbm less "
                    f"ofdm.backoff_db ({highest_dbm:g} dBm)"
                )
