"""The config sections that describe the links. Light to import."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

Clock = Literal["shared", "gpsdo", "free"]
Csi = Literal["perfect", "additive", "mmse"]
Direction = Literal["uplink", "downlink"]
Decibels = Annotated[float, Field(ge=-200, le=200)]
MAX_FRAMED_INPUTS = 512
"""The most pilots in a frame, whose size in memory grows with the square of their number."""
UNBIASED_DESIGNS = ("unbiased", "reciprocal")
"""The values of `beams.design` that give every client its intended weight."""
PILOT_BACKOFF_DB = 3
"""Pilots have low peaks, and need only this much room under full scale."""


class Section(BaseModel):
    """The base of every config section: frozen, and strict about unknown keys and values that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Ofdm(Section):
    """The section `ofdm`: the subcarriers, the carrier and the length of a burst."""

    tones: Annotated[int, Field(ge=1, le=65536)] | Literal["model"] = Field(
        52, description="Used subcarriers. `model`: as many as put the whole model in one symbol."
    )
    downlink_tones: int | None = Field(
        None, ge=1, le=65536, description="Subcarriers of the downlink, if not `tones`. Rayleigh model only."
    )
    fft_size: int = Field(
        64, ge=8, le=4096, description="The FFT's length. Bins that `tones` leaves over are guards."
    )
    dc_tones: int = Field(1, ge=1, le=63, description="Empty subcarriers at the carrier; an odd number.")
    cyclic_prefix: int = Field(16, ge=0, le=1024, description="The cyclic prefix's length, in samples.")
    subcarrier_spacing_hz: float = Field(
        15625, ge=1, le=1e7, description="The sample rate is this times `fft_size`."
    )
    carrier_hz: float = Field(915e6, ge=1e6, le=1e11, description="Centre frequency.")
    backoff_db: float = Field(12, ge=0, le=60, description="Mean power stays this far under full scale.")
    tracking_period: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Data symbols between tracking pilots. Default: 16, or as the oscillators need.",
    )
    burst_symbols: int | None = Field(
        None,
        ge=4,
        le=4096,
        description="Most data symbols in a burst. Default: about 25 ms, or as the oscillators need.",
    )

    @property
    def sample_rate_hz(self) -> float:
        return self.subcarrier_spacing_hz * self.fft_size

    @property
    def symbol_s(self) -> float:
        return (self.fft_size + self.cyclic_prefix) / self.sample_rate_hz


class CodecSettings(Section):
    """One entry of `uplink.codecs`: a codec's name and its options."""

    name: str = Field(
        description="`sign`, `sparse-projection`, `top-k`, `low-rank`, `private`, or `module:name` of an `ota.Codec`."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of the codec.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class UplinkSettings(Section):
    """The section `uplink`: how the clients' updates are sent and summed."""

    scheme: str = Field(
        "mrc",
        description="`ideal`, `paper-mrc`, `mrc`, `local-mmse`, `mmse`, `aligned`, `truncated-inversion`, "
        "`power-control`, `fsk-vote`, `digital`, or `module:name`.",
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of the scheme.")
    codecs: list[CodecSettings] = Field(
        [],
        max_length=16,
        description="Up to 16, applied in this order at the clients, and in reverse at the server. "
        "Each is a name, or the section below.",
    )
    csi: Csi = Field("mmse", description="Channel knowledge; `additive` is the cell-free paper's eq. 9.")
    power_dbm: Decibels = Field(
        10, description="A client's limit: summed over a symbol's subcarriers, averaged over a burst's data."
    )
    alpha: float | None = Field(
        None, ge=1e-12, le=1e12, description="A fixed scale in sqrt(mW); replaces `power_dbm`."
    )
    pilot_boost_db: Decibels = Field(3, description="Pilots over the data's power per subcarrier.")
    pilot_power_dbm: Decibels | None = Field(
        None, description="The pilots' power per subcarrier; replaces `pilot_boost_db`."
    )
    noise_figure_db: Decibels = Field(7, description="The noise figure of the APs' receivers, in simulation.")
    scramble: bool = Field(True, description="Spread each entry over the whole payload, on both links.")
    payload: Literal["differences", "models"] | None = Field(
        None,
        description="What the clients send. Default: `models` under the beam designs `joint`, `separate` and `random`, "
        "else `differences`.",
    )


class DownlinkSettings(Section):
    """The section `downlink`: how the model reaches the clients."""

    scheme: str = Field(
        "ideal", description="How the model reaches the clients: `ideal`, `multicast`, or `module:name`."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of the scheme.")
    csi: Literal["perfect", "mmse"] | None = Field(
        None, description="Channel knowledge. Default: `perfect` if the uplink's is, else `mmse`."
    )
    power_dbm: Decibels = Field(10, description="Each AP's limit, summed over its antennas and subcarriers.")
    pilot_boost_db: Decibels = Field(3, description="Pilots over the data's power per subcarrier.")
    noise_figure_db: Decibels = Field(
        7, description="The noise figure of the clients' receivers, in simulation."
    )
    full_model_every: int = Field(
        1, ge=1, description="Rounds between whole models; the rounds between them send differences."
    )


class BeamSettings(Section):
    """The section `beams`: how the beams of both links are designed."""

    design: Literal["unbiased", "reciprocal", "joint", "separate", "random"] = Field(
        "unbiased",
        description="`unbiased` keeps the clients' weights, as does `reciprocal`, which learns its beams over the air.",
    )
    drift_weight: float = Field(
        0.25,
        ge=0,
        le=1e6,
        description="The weight c on the harm of training from a noisy model, in the bound H that `joint` minimises. "
        "In theory it is x / (1 - x), with x = 2 eta J L.",
    )
    smoothness: float = Field(
        10,
        gt=0,
        le=1e12,
        description="The loss's smoothness L. It scales the bound H, and changes no design.",
    )


class Hosts(Section):
    """The section `hosts`: the latencies of the computers and the network, by which bursts are scheduled."""

    turnaround_s: float = Field(
        5e-3,
        ge=5e-4,
        le=0.5,
        description="The time from a radio's last captured sample to its first sent one, at its node.",
    )
    planning_s: float = Field(
        0.05,
        ge=0,
        le=2,
        description="The controller's time to turn a capture into orders. Queued bursts go on.",
    )
    message_s: float = Field(
        5e-4, ge=0, le=0.5, description="The latency of a message between controller and node."
    )
    network_bits_s: float = Field(
        1e9, ge=1e6, le=1e12, description="The bit rate of the controller's cable, each way."
    )
    processing_samples_s: float = Field(
        8e6,
        ge=1e4,
        le=1e12,
        description="The captured samples that the controller processes in a second, over all antennas.",
    )


class Faults(Section):
    """The section `faults`: what to do when a client is missing or a burst is spoiled."""

    on_missing: Literal["retry", "proceed"] = Field(
        "retry", description="`retry` waits for a missing client for `retries` attempts; `proceed` does not."
    )
    on_spoiled: Literal["retry", "accept"] = Field(
        "retry", description="`retry` sends a spoiled burst again; `accept` takes it, and reports its error."
    )
    retries: int = Field(3, ge=0, le=100, description="Further attempts after a spoiled transmission.")
    min_clients: int = Field(1, ge=1, description="With fewer clients present, the run stops.")
    error_floor_db: Decibels = Field(
        -15, description="Error beyond the receiver's prediction, over the signal, that spoils a burst."
    )
