"""From a config to an open link, on whichever backend it names."""

import inspect
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import create_model

from otafl_hw import plugins
from otafl_hw.backends import air_of, modem_over, scene_of, size_of
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.storage.reading import validate
from phy.errors import InputError
from phy.link.rounds import Link, LinkSettings
from phy.schemes import SCHEMES
from phy.schemes.base import Scheme
from phy.seams.phy import Phy
from phy.settings import Section
from phy.waveform.framed import FramedPhy

if TYPE_CHECKING:
    from sim_backend.scene import Scene


def open_link(
    config: Config | str | PathLike[str],
    *,
    scheme: Scheme | None = None,
    channel: Any = None,
    record_dir: str | PathLike[str] | None = None,
    size: int | None = None,
) -> Link:
    """The link of a config, to use in a `with` block.

    scheme and channel are your own objects, in place of `uplink.scheme` and `channel.model`.
    With record_dir, every burst and capture is kept there as SigMF. size is the updates' length, if not the
    configured model's; under `ofdm.tones: model`, the link budget and the association are worked out for it.
    """
    config = load_config(config)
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
    check_device(config)
    if scheme is not None:
        config = load_config(config, {"uplink.scheme": f"object:{type(scheme).__name__}"})
    scheme = make_scheme("uplink", scheme or config.uplink.scheme, config.uplink.options)
    if channel is None and ":" in config.channel.model:
        factory = plugins.find("channel.model", config.channel.model)
        channel = plugins.build("channel.options", factory, config.channel.options)
    elif channel is not None:  # its limits are those of any multipath model
        config = load_config(config, {"channel.model": f"object:{type(channel).__name__}"})
    settings = LinkSettings(
        config.seed, config.uplink, config.downlink, config.beams, config.faults, config.device
    )
    simulated = config.backend != "usrp" or config.usrp.virtual
    scene = scene_of(config)
    facts = {"backend": config.backend} | (scene.layout.describe() if simulated else {})
    if not config.sample_level:
        return Link(_frequency_domain(config, scene, channel, size), scheme, settings, facts)
    with ExitStack() as stack:
        air, observer = air_of(config, scene, channel), None
        stack.callback(air.close)
        if record_dir is not None:
            from otafl_hw.recordings.writer import Recorder

            air = recorder = Recorder(air, config, Path(record_dir), scheme.linear)
            observer = recorder.aggregated
        link = Link(modem_over(air, config), scheme, settings, facts, observer)
        stack.pop_all()
        return link


def make_scheme(section: str, given: Scheme | str, options: dict[str, Any]) -> Scheme:
    if isinstance(given, str):
        factory = plugins.find(f"{section}.scheme", SCHEMES.get(given, given))
        if given in SCHEMES:
            parameters = inspect.signature(factory).parameters.values()
            fields: dict[str, Any] = {each.name: (each.annotation, each.default) for each in parameters}
            options = dict(
                validate(create_model(given, __base__=Section, **fields), options, f"{section}.options")
            )
        given = plugins.build(f"{section}.options", factory, options)
    if not isinstance(given, Scheme):
        raise InputError(f"{section}: {given!r} is not an instance of otafl_hw.Scheme")
    return given


def check_device(config: Config) -> None:
    device = torch.device(config.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch finds no {config.device} here")


def _frequency_domain(config: Config, scene: "Scene", channel: Any, size: int | None) -> Phy:
    if config.channel.model == "rayleigh":
        from sim_backend.rayleigh import RayleighPhy

        if config.ofdm.tones != "model":
            return RayleighPhy(scene, config.ofdm.tones)
        from otafl_hw.tasks import payload_size

        return RayleighPhy(scene, -(-(size or payload_size(config)) // 2))
    from sim_backend.channels.propagation import Propagation
    from sim_backend.grid import SimulatedGrid

    carrier = SimulatedGrid(Propagation(scene, channel), config.impairments.gap_s)
    return FramedPhy(carrier, size_of(config), config.ofdm, config.device)
