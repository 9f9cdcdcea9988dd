"""The config sections that describe the simulated network and its channels. Light to import."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, ValidationError, WrapValidator

from phy.settings import Clock, Decibels, Section


def _one_of(choices: str) -> WrapValidator:
    """A validator whose error names all of a union's `choices`, and not only its first member."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {choices}, not {value!r:.60}") from None

    return WrapValidator(validate)


Metres = Annotated[float, Field(ge=-1e7, le=1e7)]
Position = Annotated[
    tuple[Metres, ...], Field(min_length=2, max_length=3), _one_of("[x, y] or [x, y, z] in metres")
]
LinkAxis = Literal["clients", "positions", "aps", "antennas", "draws"]
Variable = Annotated[str, Field(min_length=1, max_length=200)]
_End = Annotated[float, Field(ge=-1e13, le=1e13)]
Steps = Annotated[Variable | tuple[_End, _End], _one_of("a variable's name, or [first, last]")]
"""The values along an axis of a file: a variable's name, or the first and last of evenly spaced ones."""
Level = Annotated[Decibels | Literal["noise"], _one_of("a number from -200 to 200, or `noise`")]
LEVEL = "Added to the file's powers to give true gains. `noise`: they are the SNR at 1 mW."


class Network(Section):
    """The section `network`: the clients and APs, where they stand, and their large-scale gains."""

    clients: int = Field(20, ge=1, le=10_000, description="Single-antenna clients.")
    client_radios: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Transmitters that the clients are dealt to in turn. Each sends its clients' weighted sum. "
        "Default: one for each client.",
    )
    aps: int = Field(25, ge=1, le=10_000, description="Access points. A single one stands at the centre.")
    antennas: int = Field(4, ge=1, le=1024, description="At each AP: a half-wavelength linear array.")
    pilots: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Orthogonal pilots, which the clients share. Default: one each, or one for all of more than 24.",
    )
    side_m: float = Field(500, gt=0, le=1e6, description="The side of the square in which the radios stand.")
    wrap: bool = Field(True, description="Join the square's opposite edges, so that it has no border.")
    ap_layout: Literal["random", "grid"] = Field("random", description="`grid` makes square cells.")
    ring_m: tuple[Metres, Metres] | None = Field(
        None, description="Put the clients between these distances from the centre."
    )
    client_positions_m: list[Position] | None = Field(
        None, description="[x, y] a client; in a `scene` also [x, y, z]."
    )
    ap_positions_m: list[Position] | None = Field(
        None, description="[x, y] an AP; in a `scene` also [x, y, z]."
    )
    height_m: float = Field(10, gt=0, le=1e5, description="The APs' height above the clients.")
    gain_at_1m_db: Decibels = Field(-35.3, description="Path gain at one metre.")
    path_loss_exponent: float = Field(
        3.76, ge=0, le=8, description="At ten times the distance, the gain is lower by 10 times this in dB."
    )
    shadowing_db: float = Field(
        10, ge=0, le=30, description="The shadowing's standard deviation, independent per link."
    )
    client_gain_db: tuple[Decibels, Decibels] | None = Field(
        None, description="A bench: each client's gain to all APs, drawn in this range. Replaces geometry."
    )
    angular_spread_deg: float | None = Field(
        20, ge=0, le=180, description="Gaussian local scattering; `null` for uncorrelated antennas."
    )
    file: Path | None = Field(
        None,
        description="An .npz or .mat with `correlation` [clients, aps, antennas, antennas], linear power gain. "
        "It replaces the geometry and sets the three counts.",
    )
    variable: Variable | None = Field(None, description="The array in `file`, if not `correlation`.")
    axes: list[LinkAxis] | None = Field(None, description="The axes of `variable`, in order.")
    level_db: Level | None = Field(None, description=LEVEL)
    association: Literal["scalable", "interference", "all"] = Field(
        "scalable", description="How APs and pilots are assigned."
    )
    threshold_db: Decibels = Field(-40, description="An AP serves no client this far under its best AP.")
    control_bits_per_symbol: float = Field(
        4, ge=1e-3, le=1e6, description="The rate at which `channel_uses` counts the side channel."
    )

    @property
    def transmitters(self) -> int:
        """The number of the clients' radios: ue0, ue1, ..."""
        return self.client_radios or self.clients

    def on_air(self) -> "Network":
        """This network with one client for each transmitter, which is how the channel models see it."""
        return self.model_copy(update={"clients": self.transmitters, "client_radios": None})


class Channel(Section):
    """The section `channel`: the model of the fading, and its parameters."""

    model: str = Field(
        "rayleigh",
        description="`rayleigh`, `taps`, `tdl`, `umi`, `indoor`, `scene`, `file`, or `module:name`.",
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of a user's model.")
    tap_delays_samples: list[Annotated[float, Field(ge=0, le=4096)]] = Field(
        [0, 1, 2], min_length=1, max_length=256, description="The taps' delays, which may be fractional."
    )
    tap_powers_db: list[Decibels] = Field(
        [0, -4, -8],
        min_length=1,
        max_length=256,
        description="The taps' mean powers, one for each delay; scaled to a sum of 1.",
    )
    tdl_profile: Literal["A", "B", "C", "D", "E"] = Field(
        "A", description="The profile of TR 38.901. D and E have a line of sight."
    )
    delay_spread_s: float = Field(
        100e-9, ge=0, le=1e-3, description="The root-mean-square delay spread of `tdl`."
    )
    speed_m_s: float = Field(
        0, ge=0, le=500, description="The clients' speed. At 0 the channel is fixed within a round."
    )
    round_interval_s: float | None = Field(
        None,
        gt=0,
        le=86_400,
        description="From one round's start to the next: fading goes on, and clients move. `null` draws it afresh.",
    )
    file: Path | None = Field(
        None,
        description="For `file`, an .npz or .mat: with `variable`, or with Sionna RT's `a` and `tau`. "
        "For `scene`, your own scene's .xml.",
    )
    variable: Variable | None = Field(None, description="The array in `file` that holds the channel.")
    axes: list[Literal[LinkAxis, "frequencies", "paths"]] | None = Field(
        None, description="The axes of `variable`, in order."
    )
    level_db: Level | None = Field(None, description=LEVEL)
    frequencies_hz: Steps | None = Field(
        None, description="Along the axis `frequencies`: a variable, or [first, last] in even steps."
    )
    delays_s: Steps | None = Field(
        None, description="Along the axis `paths`: a variable, or [first, last] in even steps."
    )
    scene: str = Field("simple_street_canyon", description="A scene that Sionna RT ships, such as `munich`.")
    max_depth: int = Field(3, ge=0, le=10, description="Most walls that a traced path meets.")
    rays: int = Field(
        1_000_000,
        ge=100,
        le=10_000_000,
        description="The rays that are shot from each client, to find paths.",
    )
    diffraction: bool = Field(False, description="Also trace paths that bend around an edge.")
    static: bool = Field(False, description="Keep one channel for all rounds, as on a quiet bench.")
    reciprocal: bool = Field(False, description="The downlink sees the uplink's propagation.")
    snr_db: Decibels | None = Field(
        None,
        description="Put the noise this far under the clients' summed mean power at an AP's antenna, "
        "on both links. Replaces the noise figures.",
    )
    coherence_tones: int | None = Field(
        4, ge=1, description="Subcarriers that fade together; `null` for all."
    )
    coherence_symbols: int | None = Field(
        None, ge=1, description="Symbols that fade together; `null` for a round."
    )
    shortcuts: bool = Field(True, description="Use the exact shortcuts; `false` forces Sionna's full path.")


class Oscillator(NamedTuple):
    """The errors of a radio's reference oscillator. `Impairments` describes each field."""

    frequency_offset_ppm: float
    phase_walk_deg_sqrt_s: float
    frequency_walk_hz_sqrt_s: float
    jitter_deg: float
    drift_deg_s: float
    clock_offset_s: float


REFERENCE_HZ = 915e6
OSCILLATORS: dict[Clock, Oscillator] = {
    "shared": Oscillator(0, 1.25, 0, 0.5, 0, 0),
    "gpsdo": Oscillator(1e-3, 1.85, 0.323, 0.5, 0, 87e-9),
    "free": Oscillator(2, 9.59, 2.148, 0.5, 0, 2e-3),
}
"""Each kind of clock's oscillator at REFERENCE_HZ. docs/channels.md gives each figure's source.

The two random walks and the jitter grow in proportion to the carrier.
"""
RadioName = Annotated[str, Field(pattern=r"^(ue|ap)(0|[1-9]\d{0,3})$")]


class Interference(Section):
    """The section `impairments.interference`: another system's bursts, which all receivers hear at the same times."""

    share: float = Field(0, ge=0, le=1, description="The share of the time that it is on air.")
    burst_s: float = Field(3e-4, ge=1e-6, le=10, description="The length of each of its bursts.")
    level_db: Decibels = Field(35, description="Its power over each receiver's noise.")


class Impairments(Section):
    """The section `impairments`: how simulated radios differ from perfect ones."""

    enabled: bool = Field(True, description="`false`: perfect radios, without clipping or quantisation.")
    timing_offset_samples: float = Field(
        3, ge=0, le=1024, description="Each radio's fixed, fractional timing error is within +- this."
    )
    latency_samples: float = Field(
        0,
        ge=0,
        le=4096,
        description="Pipeline delay of every link, both ends summed.",
    )
    pipeline_samples: dict[RadioName, Annotated[float, Field(ge=0, le=200)]] = Field(
        {}, description="A named radio's further fixed delay, in each direction, such as `{ue1: 40}`."
    )
    clock_offset_s: float | None = Field(
        None, ge=0, le=0.01, description="Each radio's time is off by up to +- this. Default: by `clock`."
    )
    frequency_offset_ppm: float | None = Field(
        None, ge=0, le=100, description="Up to +- this, on carrier and sample clock. Default: by `clock`."
    )
    phase_walk_deg_sqrt_s: float | None = Field(
        None, ge=0, le=1e4, description="Random walk of an oscillator's phase. Default: by `clock`."
    )
    frequency_walk_hz_sqrt_s: float | None = Field(
        None, ge=0, le=1e3, description="Random walk of an oscillator's frequency. Default: by `clock`."
    )
    jitter_deg: float | None = Field(
        None, ge=0, le=90, description="Fast phase noise, root mean square. Default: by `clock`."
    )
    drift_deg_s: float | None = Field(
        None, ge=0, le=1e5, description="A steady turn of the phase, up to +- this. Default: by `clock`."
    )
    chain_phase_deg: float = Field(
        180, ge=0, le=180, description="Each transmit and receive chain's own phase is within +- this."
    )
    chain_gain_db: float = Field(
        0, ge=0, le=20, description="Each transmit and receive chain's gain error is within +- this."
    )
    iq_gain_db: float = Field(0.38, ge=0, le=6, description="Each chain's Q over I gain is within +- this.")
    iq_phase_deg: float = Field(2.5, ge=0, le=45, description="A chain's quadrature error is within +- this.")
    leakage_dbfs: Decibels | None = Field(
        -50, description="A transmitter's own carrier while it sends; `null` for none."
    )
    amplifier_saturation_dbfs: float | None = Field(
        None, ge=-60, le=60, description="Where a Rapp amplifier saturates; `null` for a linear one."
    )
    amplifier_smoothness: float = Field(2, ge=0.5, le=10, description="The exponent p of the Rapp amplifier.")
    amplifier_turn_deg: float = Field(
        14, ge=-90, le=90, description="The amplifier's turn of the phase, for an input at saturation."
    )
    converter_bits: int | None = Field(
        12, ge=2, le=24, description="The converters' resolution; `null` for no quantisation."
    )
    clipping: bool = Field(True, description="Converters limit I and Q to full scale.")
    full_scale_dbm: Decibels = Field(22, description="Nominal power of a full-scale sample, at each antenna.")
    rx_full_scale_dbm: Decibels | None = Field(
        None,
        description="The received power that reaches full scale. "
        "Default: set once for each receiver, from its mean received power.",
    )
    gap_s: float | None = Field(
        None,
        ge=0,
        le=60,
        description="A fixed time between bursts, with none ordered ahead. Default: by `hosts`.",
    )
    noise_dbm: dict[RadioName, Decibels] = Field(
        {}, description="Noise per subcarrier of named radios, such as `ap0`, in place of the channel's."
    )
    interference: Interference = Interference()

    def oscillator(self, clock: Clock, carrier_hz: float) -> Oscillator:
        """The oscillator of this kind of clock at this carrier, with the values set here replacing its defaults."""
        if not self.enabled:
            return Oscillator(0, 0, 0, 0, 0, 0)
        given = {name: getattr(self, name) for name in Oscillator._fields}
        usual = OSCILLATORS[clock]
        noise = {
            name: value * carrier_hz / REFERENCE_HZ
            for name, value in usual._asdict().items()
            if "walk" in name or "jitter" in name
        }
        return usual._replace(**noise | {name: value for name, value in given.items() if value is not None})
