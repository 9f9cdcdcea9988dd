"""`ota.open_channel`: a config's uplink as a differentiable function in torch, with no frame and no receiver."""

from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from otafl_hw.build.backends import scene_of
from otafl_hw.build.parts import link_parts
from otafl_hw.build.tasks import payload_size
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import check_device
from otafl_hw.plugins import OBJECT
from phy.errors import InputError
from phy.seams.grid import used_bins
from phy.streams import complex_normal, stream
from phy.units import from_db
from sim_backend.channels.propagation import Propagation, steering_of
from sim_backend.rayleigh import RayleighPhy


def open_channel(config: Config | str | PathLike[str], *, channel: Any = None) -> "BareChannel":
    """Open the uplink of a config as a function in torch, for learning transceivers.

    channel: a model of your own, in place of the config's. The radios' impairments are left out.
    """
    config = load_config(config, {} if channel is None else {"channel.model": OBJECT})
    if not config.simulated:
        raise InputError(
            f"backend: `open_channel` needs a simulated channel, which this `{config.backend}` lacks"
        )
    check_device(config)
    return BareChannel(config, link_parts(config, channel=channel).channel)


class BareChannel:
    """The uplink y = h x + noise, from `open_channel`. In each round it has the channel that a link has there.

    `air(x, round)` maps x [clients, n] to y [antennas, n], both complex and in sqrt(mW). Symbol i goes on subcarrier
    i mod `subcarriers`. The noise follows from the seed and the round, so a call can be repeated.
    """

    subcarriers: int
    noise_mw: float
    """The noise power at an antenna, on one subcarrier."""
    power_mw: float
    """A client's power limit on one subcarrier. It is not enforced here."""

    def __init__(self, config: Config, model: Any) -> None:
        self._scene = scene = scene_of(config)
        self._steer, tones = steering_of(scene, model), config.ofdm.tones
        self.subcarriers = -(-payload_size(config) // 2) if tones == "model" else tones
        self._source = Propagation(scene, model) if config.framed else RayleighPhy(scene, self.subcarriers)
        self.noise_mw = self._source.noise_mw("uplink")
        self.power_mw = from_db(config.uplink.power_dbm) / self.subcarriers

    def channel(self, round: int) -> Tensor:
        """h at the start of a round, counted from 1: [subcarriers, antennas, clients]."""
        return self._channels(round, 1)[0]

    def __call__(self, x: Tensor, round: int) -> Tensor:
        clients, tones = self._scene.network.clients, self.subcarriers
        if not isinstance(x, Tensor) or x.ndim != 2 or len(x) != clients or not x.shape[1]:
            raise InputError(f"x: should be a tensor [{clients}, n], with a row for each transmitter")
        size = x.shape[1]
        x = x.to(torch.promote_types(x.dtype, torch.complex64))
        symbols = -(-size // tones)
        channels = self._channels(round, symbols).to(x)
        held = symbols if len(channels) == 1 else self._held
        grid = pad(x, (0, len(channels) * held * tones - size)).view(clients, len(channels), held, tones)
        clean = torch.einsum("tfak,ktsf->atsf", channels, grid).flatten(1)[:, :size]
        noise = complex_normal(stream(self._scene.seed, "bare noise", round), *clean.shape)
        return clean + self.noise_mw**0.5 * torch.from_numpy(noise).to(x)

    def steer(self, /, **settings: Any) -> None:
        """Call the channel model's `steer`. Each round keeps its fading."""
        if self._steer is None:
            raise InputError("channel.model: `steer` needs a channel model of your own with a method `steer`")
        self._steer(**settings)

    @property
    def _held(self) -> int:
        """The OFDM symbols for which a changing channel holds."""
        return 1 if isinstance(self._source, Propagation) else self._scene.channel.coherence_symbols or 1

    def _channels(self, round: int, symbols: int) -> Tensor:
        """h over so many OFDM symbols: [times, subcarriers, antennas, clients], with one time if it stands still."""
        if not isinstance(round, Integral) or round < 1:
            raise InputError(f"round: should be a whole number from 1, not {round!r:.40}")
        source, ofdm = self._source, self._scene.ofdm
        source.start_round(int(round))
        if isinstance(source, RayleighPhy):
            return source.true_uplink(self.subcarriers, symbols)
        times_s = ofdm.symbol_s * (np.arange(symbols) + 0.5)
        response = source.response("uplink", times_s, used_bins(ofdm) * ofdm.subcarrier_spacing_hz)
        return torch.from_numpy(response).to(self._scene.device)
