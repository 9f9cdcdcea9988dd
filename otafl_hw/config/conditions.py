"""Which settings have no effect in a config, and why.

CONDITIONS lists what each key needs in order to have an effect. A key that no condition names always has one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from operator import attrgetter

from fl.settings import DATA_SETS
from otafl_hw.config.keys import by_key, chosen_keys, defaults
from otafl_hw.config.rules import Declared
from otafl_hw.config.schema import Config
from phy.schemes import DOWNLINKS, SCHEMES
from sim_backend.settings import Impairments


class Use:
    """One key of a config, with the facts about that config which the conditions ask for."""

    def __init__(self, config: Config, key: str, trains: bool) -> None:
        self.config, self.key, self.trains = config, key, trains
        self.network, self.channel, self.impairments = config.network, config.channel, config.impairments
        self.uplink = Declared(config.uplink.scheme, SCHEMES)
        self.downlink = Declared(config.downlink.scheme, DOWNLINKS)
        self.users_channel = config.simulated and ":" in config.channel.model
        self.users_scheme = not (self.uplink.built_in and self.downlink.built_in)

    @property
    def sends_up(self) -> bool:
        """Whether clients transmit anything: their updates, or the pilots that a scheduler may ask for."""
        training = self.config.training
        return (
            not self.uplink.exact
            or bool(training.loop)
            or training.scheduler not in ("all", "random", "largest")
        )

    @property
    def sends_down(self) -> bool:
        """Whether the model is broadcast over the air, and not handed over exactly."""
        return not self.downlink.exact

    @property
    def aps_send(self) -> bool:
        """Whether the APs transmit anything: the model, beam pilots, or beacons for radios without a cable."""
        return (
            (self.config.sample_level and self.config.clock != "shared")
            or self.sends_down
            or self.config.beams.design == "reciprocal"
        )

    @property
    def combines(self) -> bool:
        """Whether the uplink scheme may only combine at the APs, as `mrc` does, and so can use shared pilots."""
        return self.users_scheme or not (self.uplink.sounds or self.uplink.oracle)

    @property
    def has_levels(self) -> bool:
        """Whether the simulated radios have an absolute level or limit set, such as a full scale in dBm."""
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
        """Whether the simulated channel or radios depend on the time at which a burst is sent."""
        moves = self.channel.speed_m_s or self.channel.model == "file" or self.users_channel
        return self.config.backend == "sionna-waveform" or (self.config.backend == "sionna" and bool(moves))

    @property
    def power_sets_noise(self) -> bool:
        """Whether the noise is derived from the transmit power, as under `channel.snr_db`."""
        return self.config.simulated and self.channel.snr_db is not None

    @property
    def gains_follow_noise(self) -> bool:
        """Whether the channel's gains come from a file that gives them relative to the noise."""
        section = self.channel if self.channel.model == "file" else self.network
        return bool(section.file) and section.level_db == "noise"

    @property
    def noise_follows(self) -> bool:
        """Whether the noise rises and falls with the uplink's signal."""
        return self.power_sets_noise and not (self.has_levels or self.users_scheme)


@dataclass(frozen=True)
class Condition:
    """A requirement that a config must meet for some of its keys to have an effect."""

    keys: str
    """Wildcard patterns of the keys, separated by spaces. A pattern that begins with `-` excludes its keys."""
    needs: str
    """The requirement in words. It completes "this key needs ..."."""
    holds: Callable[[Use], object]
    otherwise: str = ""
    """What the key still does when the requirement is not met, if anything."""
    expected: bool = False
    """True if the manual recommends leaving these keys in a config that does not use them. They are not reported."""

    def covers(self, key: str) -> bool:
        """Whether this condition applies to the dotted key."""
        patterns = self.keys.split()
        matching = [pattern for pattern in patterns if fnmatchcase(key, pattern.removeprefix("-"))]
        return bool(matching) and not any(pattern.startswith("-") for pattern in matching)

    @property
    def text(self) -> str:
        """The requirement in words, followed by what the key does without it."""
        return f"{self.needs}, or else {self.otherwise}" if self.otherwise else self.needs


def _of(section: str, names: str) -> str:
    return " ".join(f"{section}.{name}" for name in names.split())


_PATH_LOSS = _of("network", "gain_at_1m_db path_loss_exponent shadowing_db angular_spread_deg")
_GEOMETRY = f"{_PATH_LOSS} {_of('network', 'side_m wrap ap_layout ring_m *_positions_m height_m')}"
_ARRAY = "variable axes level_db"
_GAINS = f"{_GEOMETRY} network.client_gain_db network.file {_of('network', _ARRAY)}"
_ASSOCIATION = _of("network", "association threshold_db")
_EXPECTED = "-*_walk_* -*.iq_*"
"""Patterns that exclude the impairments which also have an effect on real radios: the link allows for them."""
_STATISTICAL = "`backend: sionna` with `channel.model: rayleigh` and `channel.round_interval_s: null`"
_FRAMES = (
    "a `backend` other than `sionna`, a `channel.model` other than `rayleigh`, or `channel.round_interval_s`"
)
_SAMPLES = "`backend: sionna-waveform` or `usrp`"
_DOWNLINK = "a `downlink.scheme` other than `ideal`"

NOT_REPLAYED = Condition(
    "* -name -backend -replay.* -ofdm.* -network.clients -network.aps -network.antennas",
    "a `backend` other than `replay`, which takes it from the recording",
    lambda use: use.config.backend != "replay",
)
SIMULATED = Condition(
    f"channel.* impairments.* *.noise_figure_db {_GAINS} {_EXPECTED}",
    "simulated radios: a `backend` other than `usrp`, or `usrp.virtual: true`",
    lambda use: use.config.simulated,
)
ON_AIR = Condition(
    "clock network.* -network.clients -network.client_radios -network.file -network.variable -network.axes "
    "-network.control_bits_per_symbol channel.* ofdm.* faults.* impairments.* hosts.* usrp.lead_time_s",
    "an `uplink.scheme` or a `downlink.scheme` other than `ideal`",
    lambda use: use.sends_up or use.config.backend in ("usrp", "replay") or use.sends_down,
)

# From the general to the particular, since a user is told the first one that fails.
CONDITIONS = (
    # What is run, and on which backend
    NOT_REPLAYED,
    Condition("replay.*", "`backend: replay`", lambda use: use.config.backend == "replay"),
    Condition("replay.options", "`replay.combiner`", lambda use: use.config.replay.combiner),
    Condition(
        "usrp.* radios.* edge.* -usrp.lead_time_s",
        "`backend: usrp`",
        lambda use: use.config.backend == "usrp",
    ),
    Condition(
        "hosts.* usrp.lead_time_s",
        "`backend: usrp`, or `impairments.gap_s: null` in a simulator with time in it",
        lambda use: (
            use.config.backend == "usrp"
            or (use.has_time and (use.impairments.gap_s is None or use.key == "hosts.turnaround_s"))
        ),
    ),
    Condition(
        "hosts.turnaround_s hosts.network_bits_s hosts.processing_samples_s",
        _SAMPLES,
        lambda use: use.config.sample_level,
    ),
    Condition(
        _of("training", "rounds local_steps batch_size learning_rate evaluate_every precision")
        + " training.*optimizer* training.lr_* training.algorithm* training.until* training.loop* "
        + _of("training", "local_epochs clip_norm metrics on_round")
        + " tensorboard edge.* data.augment data.test_samples beams.smoothness",
        "training: `otafl run`, or `measure: training` in a study",
        lambda use: use.trains,
    ),
    Condition("edge.audit edge.deadline_s", "`edge.enabled: true`", lambda use: use.config.edge.enabled),
    SIMULATED,
    Condition(
        "clock impairments.* -impairments.gap_s ofdm.backoff_db",
        _SAMPLES,
        lambda use: use.config.sample_level,
    ),
    ON_AIR,
    # The task
    Condition(
        "data.dir",
        "`data.name: mnist`, `fashion-mnist` or `cifar10`",
        lambda use: use.config.data.reads_folder or use.config.data.name.endswith(":object"),
    ),
    Condition(
        "data.shards_per_client",
        "`data.partition: shards`",
        lambda use: use.config.data.partition == "shards",
    ),
    Condition(
        "data.concentration",
        "`data.partition: dirichlet`",
        lambda use: use.config.data.partition == "dirichlet",
    ),
    Condition("data.augment", "a built-in `data.name`", lambda use: use.config.data.name in DATA_SETS),
    Condition("model.norm", "`model.name: resnet18`", lambda use: use.config.model.name == "resnet18"),
    Condition(
        "training.local_steps",
        "`training.local_epochs: null`",
        lambda use: not use.config.training.local_epochs,
    ),
    Condition(
        "training.keep_optimizer_state",
        "a `training.optimizer` with a memory: another than `sgd`, or one with `training.optimizer_options`",
        lambda use: use.config.training.optimizer != "sgd" or use.config.training.optimizer_options,
    ),
    *(
        Condition(f"training.{part}_options", f"`training.{part}`", attrgetter(f"config.training.{part}"))
        for part in ("lr_schedule", "server_optimizer", "loss")
    ),
    Condition(
        "training.participants",
        "`training.scheduler: random`, `largest` or `best-channel`",
        lambda use: use.config.training.scheduler not in ("all", "error-target"),
    ),
    # The network
    Condition(_GAINS, "a `channel.model` other than `file`", lambda use: use.channel.model != "file"),
    Condition(
        f"{_GEOMETRY} network.client_gain_db", "`network.file: null`", lambda use: not use.network.file
    ),
    Condition(_GEOMETRY, "`network.client_gain_db: null`", lambda use: not use.network.client_gain_db),
    Condition(
        _PATH_LOSS,
        "a `channel.model` other than `umi`, `indoor` and `scene`",
        lambda use: use.channel.model not in ("umi", "indoor", "scene"),
    ),
    Condition(
        _of("network", "wrap ap_layout ring_m"),
        "a `channel.model` other than `scene`",
        lambda use: use.channel.model != "scene",
    ),
    Condition(_of("network", _ARRAY), "`network.file`", lambda use: use.network.file),
    Condition(
        "network.height_m",
        "an AP without a z in `network.ap_positions_m`",
        lambda use: any(len(position) < 3 for position in use.network.ap_positions_m or [()]),
    ),
    Condition(
        "network.angular_spread_deg", "`network.antennas` above 1", lambda use: use.network.antennas > 1
    ),
    Condition(
        "network.ap_layout",
        "`network.aps` above 1, and `network.ap_positions_m: null`",
        lambda use: use.network.aps > 1 and not use.network.ap_positions_m,
    ),
    Condition(
        "network.ring_m", "`network.client_positions_m: null`", lambda use: not use.network.client_positions_m
    ),
    Condition(
        "network.side_m",
        "`network.wrap: true`, or radios without given positions",
        lambda use: (
            (use.network.wrap and use.channel.model != "scene")
            or not (use.network.client_positions_m and use.network.ap_positions_m)
        ),
    ),
    Condition(
        "network.gain_at_1m_db",
        "`channel.snr_db: null`",
        lambda use: not use.noise_follows,
        otherwise="the noise follows it, and the error stays flat",
    ),
    Condition("channel.coherence_*", _STATISTICAL, lambda use: not use.config.framed),
    Condition(
        "network.pilots",
        "an `uplink.scheme` that only combines, such as `mrc`, or `aligned` on frames",
        lambda use: use.combines or (use.config.framed and use.uplink.steers),
    ),
    Condition(_ASSOCIATION, "an `uplink.scheme` that only combines, such as `mrc`", lambda use: use.combines),
    Condition(
        _ASSOCIATION,
        f"`network.pilots`, or {_STATISTICAL}",
        lambda use: use.network.pilots or not use.config.framed,
    ),
    Condition(
        "network.threshold_db",
        "a `network.association` other than `all`",
        lambda use: use.network.association != "all",
    ),
    # The channel and the waveform
    Condition("channel.tap_*", "`channel.model: taps`", lambda use: use.channel.model == "taps"),
    Condition(
        "channel.tdl_profile channel.delay_spread_s",
        "`channel.model: tdl`",
        lambda use: use.channel.model == "tdl",
    ),
    Condition(
        _of("channel", f"{_ARRAY} frequencies_hz delays_s"),
        "`channel.model: file`",
        lambda use: use.channel.model == "file",
    ),
    Condition(
        _of("channel", "scene max_depth rays diffraction"),
        "`channel.model: scene`",
        lambda use: use.channel.model == "scene",
    ),
    Condition("channel.scene", "`channel.file: null`", lambda use: not use.channel.file),
    Condition(
        "channel.shortcuts",
        f"{_SAMPLES}, or `channel.model: rayleigh` with an `uplink.scheme` such as `mrc`",
        lambda use: use.config.sample_level or (not use.config.framed and use.combines),
    ),
    Condition(
        "ofdm.dc_tones ofdm.tracking_period ofdm.burst_symbols faults.error_floor_db faults.on_*",
        _FRAMES,
        lambda use: use.config.framed or (use.key == "faults.on_missing" and use.users_scheme),
    ),
    Condition(
        "ofdm.carrier_hz",
        f"{_SAMPLES}, `channel.speed_m_s` above 0, `channel.frequencies_hz`, "
        "or `channel.model: umi`, `indoor` or `scene`",
        lambda use: (
            use.config.sample_level
            or use.channel.speed_m_s
            or use.channel.frequencies_hz
            or use.channel.model in ("umi", "indoor", "scene")
        ),
    ),
    # The links
    Condition(
        "uplink.alpha uplink.pilot_* uplink.noise_figure_db",
        "an `uplink.scheme` other than `ideal`",
        lambda use: use.sends_up or not use.downlink.built_in,
    ),
    Condition(
        "uplink.power_dbm",
        "an `uplink.scheme` other than `ideal`",
        lambda use: use.sends_up or not use.downlink.built_in or (use.power_sets_noise and use.sends_down),
    ),
    Condition(
        "uplink.csi",
        "an `uplink.scheme` or a `downlink.scheme` other than `ideal`",
        lambda use: use.sends_up or use.sends_down,
    ),
    Condition(
        "uplink.power_dbm",
        "`uplink.alpha: null`",
        lambda use: (
            not use.config.uplink.alpha or use.power_sets_noise or use.network.association == "interference"
        ),
        otherwise="it is only a nominal level, as for preambles",
    ),
    Condition(
        "uplink.power_dbm",
        "`channel.snr_db: null`",
        lambda use: (
            not (use.noise_follows and use.sends_up)
            or use.config.uplink.alpha
            or use.config.uplink.pilot_power_dbm is not None
        ),
        otherwise="the noise of both links follows it, and the uplink's error stays flat",
    ),
    Condition(
        "uplink.pilot_boost_db",
        "`uplink.pilot_power_dbm: null`",
        lambda use: use.config.uplink.pilot_power_dbm is None,
    ),
    Condition("*.noise_figure_db", "`channel.snr_db: null`", lambda use: use.channel.snr_db is None),
    Condition(
        "uplink.noise_figure_db",
        "a file's `level_db` other than `noise`",
        lambda use: not use.gains_follow_noise,
        otherwise="the gains follow it, and the uplink's error stays flat",
    ),
    Condition(
        "uplink.scramble faults.error_floor_db",
        f"an analog `uplink.scheme`, or {_DOWNLINK}",
        lambda use: use.uplink.linear is not False or use.sends_down,
    ),
    Condition(
        _of("downlink", "csi full_model_every") + " ofdm.downlink_tones beams.drift_weight beams.smoothness",
        _DOWNLINK,
        lambda use: use.sends_down or (use.key.startswith("beams") and use.users_scheme),
    ),
    Condition(
        _of("downlink", "power_dbm pilot_boost_db noise_figure_db") + " channel.reciprocal",
        f"{_DOWNLINK}, or the beacons of `clock: free` or `gpsdo`",
        lambda use: use.aps_send,
    ),
    Condition(
        "beams.design",
        "`uplink.scheme: aligned` or `downlink.scheme: multicast`",
        lambda use: use.users_scheme or use.uplink.steers or use.downlink.steers,
    ),
    Condition(
        "beams.drift_weight",
        "`beams.design: joint`, or training, which reports H",
        lambda use: use.trains or use.config.beams.design == "joint" or use.users_scheme,
    ),
    # The radios
    Condition(
        "impairments.gap_s",
        "`backend: sionna-waveform`, or `sionna` with `channel.speed_m_s` above 0 or `channel.model: file`",
        lambda use: use.has_time,
    ),
    Condition(
        "impairments.* -*.enabled -*.gap_s -*full_scale_dbm -*.noise_dbm -*_walk_*",
        "`impairments.enabled: true`",
        lambda use: use.impairments.enabled,
    ),
    Condition(
        "impairments.*_walk_*",
        "`impairments.enabled: true` on simulated radios, or a `clock` other than `shared`",
        lambda use: (use.impairments.enabled and use.config.simulated) or use.config.clock != "shared",
    ),
    Condition(
        "impairments.amplifier_smoothness impairments.amplifier_turn_deg",
        "`impairments.amplifier_saturation_dbfs`",
        lambda use: use.impairments.amplifier_saturation_dbfs is not None,
    ),
    Condition(
        "impairments.interference.* -*.share",
        "`impairments.interference.share` above 0",
        lambda use: use.impairments.interference.share,
    ),
    Condition(
        "usrp.virtual_* -usrp.virtual_model", "`usrp.virtual: true`", lambda use: use.config.usrp.virtual
    ),
    Condition(
        "usrp.virtual_model radios.*.virtual_model",
        "`usrp.virtual: true`",
        lambda use: use.config.usrp.virtual,
        expected=True,
    ),
    Condition(
        "usrp.nodes.* -usrp.nodes.*.limits*",
        "`usrp.virtual: false`",
        lambda use: not use.config.usrp.virtual,
        expected=True,
    ),
    Condition(
        "usrp.virtual_environment", "`usrp.virtual_air: null`", lambda use: not use.config.usrp.virtual_air
    ),
    Condition(
        "usrp.key radios.*.key",
        "nodes that you start: `usrp.virtual: false`, or `usrp.virtual_air`",
        lambda use: not use.config.usrp.virtual or use.config.usrp.virtual_air,
        expected=True,
    ),
    Condition(
        "radios.*",
        "`network.clients`, `network.client_radios` or `network.aps` to count this radio",
        lambda use: (
            int(use.key.split(".")[1][2:])
            < (use.network.aps if use.key.startswith("radios.ap") else use.network.transmitters)
        ),
    ),
)

_SCENE = ("network", "channel", "ofdm", "uplink", "downlink")
"""The sections that a user's channel model is given whole. Any key in them may then have an effect."""


@cache
def conditions_of(key: str) -> tuple[Condition, ...]:
    """The conditions that apply to a dotted key, from the general to the particular."""
    return tuple(condition for condition in CONDITIONS if condition.covers(key))


def unmet_condition(config: Config, key: str, trains: bool = True) -> Condition | None:
    """The first condition that leaves the key without effect, or None. trains: False for a link measurement."""
    use = Use(config, key, trains)
    if use.users_channel and config.backend != "replay" and key.partition(".")[0] in _SCENE:
        return None
    return next((condition for condition in conditions_of(key) if not condition.holds(use)), None)


def unused_settings(config: Config, trains: bool = True) -> dict[str, str]:
    """The keys that the user set and that have no effect, each with a reason such as "needs `replay.combiner`".

    Keys that share a cause have equal reasons. What a preset sets is left out, and so are the defaults that a stored
    config spells out. trains: False for a link measurement.
    """
    chosen, unused = chosen_keys(config), {}
    for key, value in by_key(config.model_dump(exclude_unset=True)).items():
        cleared = value is None and defaults().get(key) is None
        if key in chosen and not cleared:
            condition = unmet_condition(config, key, trains)
            if condition and not condition.expected:
                unused[key] = f"needs {condition.text}"
    return unused
