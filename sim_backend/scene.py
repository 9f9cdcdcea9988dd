"""Everything that a simulator is told about the world."""

from dataclasses import dataclass
from functools import cached_property

from phy.settings import Direction, DownlinkSettings, Ofdm, UplinkSettings
from phy.units import from_db, thermal_noise_mw
from sim_backend.layout import Layout, make_layout
from sim_backend.settings import Channel, Network


@dataclass(frozen=True)
class Scene:
    seed: int
    network: Network
    channel: Channel
    ofdm: Ofdm
    uplink: UplinkSettings
    downlink: DownlinkSettings
    device: str = "cpu"

    @cached_property
    def layout(self) -> Layout:
        return make_layout(self.network, self.seed)

    def noise_mw(self, direction: Direction, summed_gain: float) -> float:
        """Noise per subcarrier at one antenna. summed_gain: the clients' mean gains to an antenna, summed."""
        if self.channel.snr_db is None:
            link = self.uplink if direction == "uplink" else self.downlink
            return thermal_noise_mw(self.ofdm.subcarrier_spacing_hz, link.noise_figure_db)
        return from_db(self.uplink.power_dbm - self.channel.snr_db) * summed_gain / int(self.ofdm.tones)
