"""`ota.open_link`: builds and opens the link of a config, on whichever backend it names."""

from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fl.clients import Trainers
from fl.codecs.base import Codec
from otafl_hw.build.backends import air_of, modem_over, ranging_over, scene_of, size_of, timing_budget_of
from otafl_hw.build.parts import Parts, link_parts, link_settings
from otafl_hw.build.tasks import payload_size
from otafl_hw.config.load import load_config
from otafl_hw.config.rules import unmet_needs
from otafl_hw.config.schema import Config
from otafl_hw.hardware.control.controller import Controller
from otafl_hw.plugins import OBJECT
from otafl_hw.round.link import Link, local_clients
from otafl_hw.round.server import LinkState
from otafl_hw.storage.reading import refusal
from phy.errors import InputError
from phy.schemes.base import Scheme
from phy.schemes.downlink import Downlink
from phy.seams.phy import Phy
from phy.waveform.framed import FramedPhy
from sim_backend.channels.propagation import Propagation, describe_network, steering_of

if TYPE_CHECKING:
    from sim_backend.scene import Scene


def open_link(
    config: Config | str | PathLike[str],
    *,
    scheme: Scheme | None = None,
    downlink: Downlink | None = None,
    codecs: Sequence[Codec] | None = None,
    channel: Any = None,
    record_dir: str | PathLike[str] | None = None,
    size: int | None = None,
    secret_seed: int | None = None,
) -> Link:
    """Open the link of a config, to use in a `with` block.

    scheme, downlink, codecs and channel are your own objects, in place of those that the config names. With
    record_dir, every burst and capture is kept there as SigMF. size is the updates' length, if not the configured
    model's; under `ofdm.tones: model`, the link budget and the association are worked out for it. A codec's secret
    noise, as that of `private`, is fresh on each link. secret_seed makes it repeatable in simulation, and so must
    differ between links that carry the same clients' data. Radios never use it.
    """
    return build_link(config, None, scheme, downlink, codecs, channel, record_dir, size, secret_seed)


def build_link(
    config: Config | str | PathLike[str],
    trainers: Trainers | None,
    scheme: Scheme | None = None,
    downlink: Downlink | None = None,
    codecs: Sequence[Codec] | None = None,
    channel: Any = None,
    record_dir: str | PathLike[str] | None = None,
    size: int | None = None,
    secret_seed: int | None = None,
) -> Link:
    """Open a link as `open_link` does. trainers: how its clients train, or None if the caller gives the updates."""
    given = {"uplink.scheme": scheme, "downlink.scheme": downlink, "channel.model": channel}
    config = load_config(config, {key: OBJECT for key, part in given.items() if part is not None})
    if config.backend == "replay":
        raise InputError(
            "backend: `replay` cannot train or send, since another result would change what is sent next. "
            "Use `otafl link`, or `replay` in Python"
        )
    if config.record and record_dir is None:
        raise InputError(
            "record: a recording needs a folder; use `otafl run`, `otafl link --out`, or record_dir="
        )
    if record_dir is not None and not config.sample_level:
        raise InputError("record_dir: `backend: sionna` has no samples; use sionna-waveform or usrp")
    if not isinstance(secret_seed, Integral | None):
        raise InputError(f"secret_seed: should be a whole number, not {secret_seed!r:.80}")
    parts = checked_parts(config, scheme, downlink, codecs, channel)
    settings, scene = link_settings(config), scene_of(config)
    facts = facts_of(config, scene, parts)
    secret_seed = None if config.backend == "usrp" else secret_seed
    shared = LinkState(local_clients(config.network.clients, parts, settings, trainers, secret_seed), parts)
    shared.steer = steering_of(scene, parts.channel)
    if not config.sample_level:
        return Link(_frequency_domain(config, scene, parts, size), settings, shared, facts)
    with ExitStack() as stack:
        air = air_of(config, scene, parts.channel)
        stack.callback(air.close)
        ranging = ranging_over(air, config)
        shared.traffic = air.client_bytes if isinstance(air, Controller) else None
        if record_dir is not None:
            from otafl_hw.recordings.writer import Recorder

            air = shared.observer = Recorder(air, config, Path(record_dir), parts.scheme.linear)
        link = Link(modem_over(air, config, ranging), settings, shared, facts)
        stack.pop_all()
        return link


def checked_parts(
    config: Config, scheme: Any = None, downlink: Any = None, codecs: Any = None, channel: Any = None
) -> Parts:
    """Build the link's parts, and refuse a missing device or a scheme whose needs the config does not meet."""
    check_device(config)
    parts = link_parts(config, scheme, downlink, codecs, channel)
    if found := unmet_needs(config, parts.scheme, parts.downlink):
        raise refusal(config.name, found)
    return parts


def facts_of(config: Config, scene: "Scene", parts: Parts) -> dict[str, Any]:
    """The backend's name and any simulated network's layout, for `link.describe`."""
    return {"backend": config.backend} | (describe_network(scene, parts.channel) if config.simulated else {})


def check_device(config: Config) -> None:
    """Raise InputError if the config names a GPU that torch cannot use here."""
    device = torch.device(config.device)
    if device.type != "cuda":
        return
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch finds no {config.device} here")
    if not torch.cuda.is_available():
        raise InputError(
            f"device: torch finds {config.device} but cannot use it. The NVIDIA driver may be too old for this "
            f"torch, which is built for CUDA {torch.version.cuda}: update it, or install a torch for an older CUDA"
        )


def _frequency_domain(config: Config, scene: "Scene", parts: Parts, size: int | None) -> Phy:
    if not config.framed:
        from sim_backend.rayleigh import RayleighPhy

        tones = config.ofdm.tones
        nominal = -(-(size or payload_size(config)) // 2) if tones == "model" else tones
        return RayleighPhy(scene, nominal, parts.scheme.unbiased)
    from sim_backend.grid import SimulatedGrid

    budget = timing_budget_of(config)
    grid = SimulatedGrid(Propagation(scene, parts.channel), budget.round_trip_s)
    return FramedPhy(grid, size_of(config), config.ofdm, budget, config.device)
