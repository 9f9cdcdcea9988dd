"""Finds the settings that cannot be simulated, before a run starts. Light to import."""

import math

from phy.seams.air import roles_of
from phy.settings import Clock, Ofdm
from sim_backend.settings import Channel, Impairments, Network

MODELS = ("rayleigh", "taps", "tdl", "umi", "indoor", "scene", "file")
SPEED_OF_LIGHT_M_S = 299_792_458.0
MAX_3GPP_LINKS = 20_000
"""The limit on clients x APs x antennas under the TR 38.901 models."""
MAX_RAY_STEPS = 30_000_000
"""The limit on rays x depth. The tracer takes about 2 GiB for so many."""
TDL_REACH = {"A": 9.6586, "B": 4.7834, "C": 8.6523, "D": 12.525, "E": 20.6519}
"""Each profile's last delay over its delay spread (TR 38.901, tables 7.7.2)."""


def problems(
    network: Network,
    channel: Channel,
    ofdm: Ofdm,
    impairments: Impairments,
    sample_level: bool,
    clock: Clock = "shared",
) -> list[str]:
    """One line for each reason why this channel cannot be simulated.

    sample_level: the backend passes samples through simulated radios.
    """
    found = _model_problems(network, channel, ofdm, sample_level)
    found += variable_problems(channel) if channel.file and channel.model == "file" else []
    spread = 0.0
    if channel.model == "taps":
        spread = max(channel.tap_delays_samples) - min(channel.tap_delays_samples)
    elif channel.model == "tdl":
        spread = TDL_REACH[channel.tdl_profile] * channel.delay_spread_s * ofdm.sample_rate_hz
    timing = timing_span(impairments, clock, ofdm) if sample_level else 0
    if spread + timing > ofdm.cyclic_prefix:
        found.append(prefix_problem(spread, timing, ofdm))
    if sample_level:
        roles = roles_of(network.clients, network.aps, network.antennas)
        found += [
            f"impairments.{key}: the network has no radio {name}"
            for key in ("noise_dbm", "pipeline_samples")
            for name in getattr(impairments, key)
            if name not in roles
        ]
    return found


def variable_problems(section: Network | Channel) -> list[str]:
    """One message for each mistake in the keys that describe a file's array: `variable`, `axes` and so on."""
    name, axes = type(section).__name__.lower(), list(map(str, section.axes or ()))
    given = {key: getattr(section, key) is not None for key in ("variable", "axes", "level_db")}
    if (given["variable"] or given["axes"]) and not all(given.values()):
        return [
            f"{name}.{key}: a named array needs all of {name}.variable, {name}.axes and {name}.level_db"
            for key in given
            if not given[key]
        ]
    found, antennas = [], 2 if isinstance(section, Network) else 1
    if given["axes"] and ("clients" in axes) == ("positions" in axes):
        found.append(f"{name}.axes: should have either `clients`, or `positions` to draw them from")
    for axis in sorted(set(axes)):
        if axes.count(axis) != (count := antennas if axis == "antennas" else 1):
            found.append(f"{name}.axes: `{axis}` should come {('once', 'twice')[count - 1]}, or not at all")
    if isinstance(section, Channel):
        if {"frequencies", "paths"} <= set(axes):
            found.append("channel.axes: should have `frequencies` or `paths`, not both")
        for along, key in (("frequencies", "frequencies_hz"), ("paths", "delays_s")):
            if (along in axes) != bool(getattr(section, key)):
                found.append(f"channel.{key}: it and `{along}` in channel.axes need each other")
    return found


def largest_shift_hz(channel: Channel, ofdm: Ofdm) -> float:
    """The largest Doppler shift: that of a path along a client's motion."""
    return channel.speed_m_s * ofdm.carrier_hz / SPEED_OF_LIGHT_M_S


def timing_span(impairments: Impairments, clock: Clock, ofdm: Ofdm) -> float:
    """The samples that timing errors can put between two links: both ends may be early, or both late.

    A free clock's offset does not count, since a beacon takes it out.
    """
    if not impairments.enabled:
        return 0
    clock_offset_s = 0 if clock == "free" else impairments.oscillator(clock, ofdm.carrier_hz).clock_offset_s
    return 4 * (impairments.timing_offset_samples + clock_offset_s * ofdm.sample_rate_hz)


def prefix_problem(spread: float, timing: float, ofdm: Ofdm) -> str:
    """The message for a cyclic prefix that is shorter than the delay `spread` plus the `timing` errors."""
    offsets = f" and the timing offsets of a link's two radios {timing:.3g}" if timing else ""
    return (
        f"ofdm.cyclic_prefix: {ofdm.cyclic_prefix} samples are too few: the channel's delays span "
        f"{spread:.3g}{offsets}. Set it to {math.ceil(spread + timing)} or more"
        + (", or lower impairments.timing_offset_samples" if timing else "")
    )


def _model_problems(network: Network, channel: Channel, ofdm: Ofdm, sample_level: bool) -> list[str]:
    model, found = channel.model, []
    if model not in MODELS and ":" not in model:
        found.append(f"channel.model: {model!r} is none of {', '.join(MODELS)}, nor `module:name`")
    if model in MODELS and channel.options:
        found.append(f"channel.options: only a `module:name` model takes them, not `{model}`")
    if model == "taps" and len(channel.tap_delays_samples) != len(channel.tap_powers_db):
        found.append(
            f"channel.tap_powers_db: {len(channel.tap_powers_db)} powers for the "
            f"{len(channel.tap_delays_samples)} delays of channel.tap_delays_samples"
        )
    if model == "file" and not channel.file:
        found.append("channel.file: the `file` model needs an .npz or a .mat")
    if model not in ("file", "scene") and channel.file:
        found.append(
            f"channel.file: the model `{model}` would ignore it; set channel.model to `file` or `scene`"
        )
    if model == "scene" and channel.rays * channel.max_depth > MAX_RAY_STEPS:
        found.append(f"channel.rays: times channel.max_depth, it is over the limit of {MAX_RAY_STEPS:,}")
    if model not in ("file", "scene") and not (network.file or network.client_gain_db):
        found += [
            f"network.{key}: only `channel.model: scene` takes [x, y, z]; give [x, y] and network.height_m"
            for key in ("client_positions_m", "ap_positions_m")
            if any(len(position) == 3 for position in getattr(network, key) or ())
        ]
    if model == "file" and channel.speed_m_s:
        found.append("channel.speed_m_s: a file's motion comes from its `doppler` array; leave this at 0")
    if channel.static and channel.round_interval_s:
        found.append(
            "channel.round_interval_s: time cannot go on in a `static` channel; unset one of the two"
        )
    if model in ("umi", "indoor", "scene") and (network.file or network.client_gain_db):
        found.append(f"channel.model: `{model}` needs positions; unset network.file and client_gain_db")
    if model in ("umi", "indoor") and ofdm.carrier_hz < 0.5e9:
        found.append(f"ofdm.carrier_hz: `{model}` is defined from 0.5 to 100 GHz")
    links = network.clients * network.aps * network.antennas
    if model in ("tdl", "umi", "indoor") and links > MAX_3GPP_LINKS:
        found.append(
            f"channel.model: `{model}` takes at most {MAX_3GPP_LINKS:,} pairs of antennas, "
            f"not {links:,}; `taps` has no such limit"
        )
    if ofdm.tones == "model" and (sample_level or model != "rayleigh"):
        found.append("ofdm.tones: `model` needs channel.model `rayleigh` on the `sionna` backend")
    doppler_hz = largest_shift_hz(channel, ofdm)
    if doppler_hz > ofdm.subcarrier_spacing_hz / 10:
        found.append(
            f"channel.speed_m_s: a Doppler shift of {doppler_hz:.3g} Hz is over a tenth of "
            "ofdm.subcarrier_spacing_hz, so the subcarriers would not stay apart"
        )
    return found
