"""The settings, the layout and the time that a simulator works from."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from phy.errors import InputError
from phy.settings import Direction, DownlinkSettings, Ofdm, UplinkSettings
from phy.units import from_db, thermal_noise_mw, to_db
from sim_backend.arrays import band_noise_mw
from sim_backend.layout import NetworkLayout, headings, make_layout, moved, square_root
from sim_backend.settings import Channel, Network

ON_THE_LAYOUT = ("rayleigh", "taps", "tdl")
"""The channel models whose mean gains are the layout's."""


@dataclass
class Steering:
    """Counts the calls of a channel model's `steer`, so that a simulator knows when to draw its paths again."""

    count: int = 0


@dataclass(frozen=True)
class Scene:
    """A simulated network at one time: its config sections, its seed, and the layout that follows from them."""

    seed: int
    network: Network
    channel: Channel
    ofdm: Ofdm
    uplink: UplinkSettings
    downlink: DownlinkSettings
    device: str = "cpu"
    time_s: float = 0.0
    """When the round begins. It stays 0 without `channel.round_interval_s`."""
    start: "Scene | None" = field(default=None, repr=False)
    """The scene at time 0, if this is a later one."""
    steering: Steering = field(default_factory=Steering, repr=False, compare=False)

    def at(self, time_s: float) -> "Scene":
        """The same scene `time_s` after its start."""
        return replace(self, time_s=time_s, start=self) if time_s else self

    @property
    def velocities_m_s(self) -> np.ndarray:
        """Each client's velocity: [clients, 2]."""
        return self.channel.speed_m_s * headings(self.seed, self.network.clients)

    @cached_property
    def layout(self) -> NetworkLayout:
        """The positions and correlations, with the clients where they are at `time_s`."""
        if self.start:
            return moved(self.start.layout, self.network, self.seed, self.channel.speed_m_s * self.time_s)
        network = self.network
        layout = make_layout(network, self.seed, band_noise_mw(self.ofdm, self.uplink))
        if self.channel.model in ON_THE_LAYOUT:
            source = "network.gain_at_1m_db, with the distances and network.shadowing_db"
            if network.file or network.client_gain_db:
                source = f"network.file: {network.file}" if network.file else "network.client_gain_db"
            self.check_passive(layout.gain, source)
        return layout

    @cached_property
    def root(self) -> np.ndarray:
        """The square root B of each link's correlation, B B^H = R. It gives white fading that gain and correlation."""
        return square_root(self.layout.correlation, hermitian=self.channel.round_interval_s is not None)

    def check_passive(self, gain: np.ndarray, source: str, margin_db: float = 1e-3) -> None:
        """Refuse gains [clients, aps] over 0 dB, unless `channel.snr_db` sets the noise relative to them."""
        if self.channel.snr_db is None and gain.max() > from_db(margin_db):
            client, ap = np.unravel_index(gain.argmax(), gain.shape)
            raise InputError(
                f"{source}: the path gain between client {client} and AP {ap} is {to_db(gain.max()):+.3g} dB. "
                "Over 0 dB, more power arrives than was sent. Give true gains with path loss: negative in a "
                "`_db` key, and linear (not dB) in a file or a model. If they are normalised, as by the "
                "noise, set channel.snr_db in place of thermal noise"
            )

    def noise_mw(self, direction: Direction, summed_gain: float) -> float:
        """Noise per subcarrier at one antenna. summed_gain: the clients' mean gains to an antenna, summed."""
        if self.channel.snr_db is None:
            link = self.uplink if direction == "uplink" else self.downlink
            return thermal_noise_mw(self.ofdm.subcarrier_spacing_hz, link.noise_figure_db)
        return from_db(self.uplink.power_dbm - self.channel.snr_db) * summed_gain / int(self.ofdm.tones)
