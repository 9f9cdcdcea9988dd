"""What a condition on a key is, and the facts about a config that it may ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from otafl_hw.config.declared import Declared
from otafl_hw.config.schema import Config
from phy.schemes import DOWNLINKS, SCHEMES
from sim_backend.settings import Impairments


class Use:
    """One key of a config that is put to use, with the facts that several conditions ask for."""

    def __init__(self, config: Config, key: str, trains: bool) -> None:
        self.config, self.key, self.trains = config, key, trains
        self.network, self.channel, self.impairments = config.network, config.channel, config.impairments
        self.uplink = Declared(config.uplink.scheme, SCHEMES)
        self.downlink = Declared(config.downlink.scheme, DOWNLINKS)
        self.users_channel = config.simulated and ":" in config.channel.model
        self.users_scheme = not (self.uplink.built_in and self.downlink.built_in)

    @property
    def sends_up(self) -> bool:
        """The updates, or the pilots that a scheduler may ask for."""
        return not self.uplink.exact or self.config.training.scheduler not in ("all", "random", "largest")

    @property
    def sends_down(self) -> bool:
        return not self.downlink.exact

    @property
    def aps_send(self) -> bool:
        """The model, or the beacon that free clocks follow."""
        return (self.config.sample_level and self.config.clock == "free") or self.sends_down

    @property
    def combines(self) -> bool:
        """Whether the APs may work from shared pilots, and from the statistics of the clients they serve."""
        return self.users_scheme or not (self.uplink.sounds or self.uplink.oracle)

    @property
    def has_levels(self) -> bool:
        """Whether the simulated radios were given a level in dBm, or a limit, that the signal is held against."""
        keys = (
            "amplifier_saturation_dbfs",
            "converter_bits",
            "full_scale_dbm",
            "rx_full_scale_dbm",
            "noise_dbm",
            "leakage_dbfs",
        )
        given, usual = self.impairments, Impairments()
        return self.config.sample_level and any(getattr(given, key) != getattr(usual, key) for key in keys)

    @property
    def has_time(self) -> bool:
        """Whether it matters to a simulator when a burst goes."""
        moves = self.channel.speed_m_s or self.channel.model == "file" or self.users_channel
        return self.config.backend == "sionna-waveform" or (self.config.backend == "sionna" and bool(moves))

    @property
    def power_sets_noise(self) -> bool:
        return self.config.simulated and self.channel.snr_db is not None

    @property
    def gains_follow_noise(self) -> bool:
        section = self.channel if self.channel.model == "file" else self.network
        return bool(section.file) and section.level_db == "noise"

    @property
    def noise_follows(self) -> bool:
        """Whether the noise rises and falls with the uplink's signal."""
        return self.power_sets_noise and not (self.has_levels or self.users_scheme)


@dataclass(frozen=True)
class Condition:
    keys: str
    """Patterns, with spaces between them. One that begins with `-` is an exception."""
    needs: str
    """Completes "it needs ...", and names the key that would give it an effect."""
    holds: Callable[[Use], object]
    otherwise: str = ""
    """What the key still does without it, if anything."""
    expected: bool = False
    """The manual asks for such a file, so the user is not told."""

    def covers(self, key: str) -> bool:
        patterns = self.keys.split()
        matching = [pattern for pattern in patterns if fnmatchcase(key, pattern.removeprefix("-"))]
        return bool(matching) and not any(pattern.startswith("-") for pattern in matching)

    @property
    def text(self) -> str:
        return f"{self.needs}, or else {self.otherwise}" if self.otherwise else self.needs
