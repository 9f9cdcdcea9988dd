"""The config sections that describe the simulated network and its channels. Light to import."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from phy.settings import Decibels, Section

Metres = Annotated[float, Field(ge=-1e7, le=1e7)]


class Network(Section):
    clients: int = Field(20, ge=1, le=10_000, description="Single-antenna clients.")
    aps: int = Field(25, ge=1, le=10_000, description="Access points. A single one stands at the centre.")
    antennas: int = Field(4, ge=1, le=1024, description="At each AP: a half-wavelength linear array.")
    pilots: int | None = Field(
        None, ge=1, le=10_000, description="Orthogonal pilots; one a client unless set. Fewer are shared."
    )
    side_m: float = Field(500, gt=0, le=1e6, description="Side of the square.")
    wrap: bool = Field(True, description="Join the square's opposite edges, so that it has no border.")
    ap_layout: Literal["random", "grid"] = Field("random", description="`grid` makes square cells.")
    ring_m: tuple[Metres, Metres] | None = Field(
        None, description="Put the clients between these distances from the centre."
    )
    client_positions_m: list[tuple[Metres, Metres]] | None = Field(None, description="[x, y] a client.")
    ap_positions_m: list[tuple[Metres, Metres]] | None = Field(None, description="[x, y] an AP.")
    height_m: float = Field(10, gt=0, le=1e5, description="Of the APs above the clients.")
    gain_at_1m_db: Decibels = Field(-35.3, description="Path gain at one metre.")
    path_loss_exponent: float = Field(
        3.76, ge=0, le=8, description="The gain falls by 10 times this a decade."
    )
    shadowing_db: float = Field(10, ge=0, le=30, description="Standard deviation, independent per link.")
    client_gain_db: tuple[Decibels, Decibels] | None = Field(
        None, description="A bench: each client's gain to all APs, drawn in this range. Replaces geometry."
    )
    angular_spread_deg: float | None = Field(
        20, ge=0, le=180, description="Gaussian local scattering; `null` for uncorrelated antennas."
    )
    file: Path | None = Field(
        None,
        description="An .npz with `correlation` [clients, aps, antennas, antennas], linear power gain. "
        "It replaces the geometry and sets the three counts.",
    )
    association: Literal["scalable", "interference", "all"] = Field(
        "scalable", description="How APs and pilots are assigned."
    )
    threshold_db: Decibels = Field(-40, description="An AP serves no client this far under its best AP.")


class Channel(Section):
    model: str = Field(
        "rayleigh", description="`rayleigh`, `taps`, `tdl`, `umi`, `indoor`, `file`, or `module:name`."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments of a user's model.")
    static: bool = Field(False, description="Keep one channel for all rounds, as on a quiet bench.")
    reciprocal: bool = Field(False, description="The downlink sees the uplink's propagation.")
    snr_db: Decibels | None = Field(
        None,
        description="Put the noise this far under the clients' summed mean power at an AP's antenna, "
        "on both links. Replaces the noise figures.",
    )
    coherence_tones: int | None = Field(
        4, ge=1, description="`rayleigh` on `sionna`: subcarriers that fade together; `null` for all."
    )
    coherence_symbols: int | None = Field(
        None, ge=1, description="`rayleigh` on `sionna`: symbols that fade together; `null` for a round."
    )
    shortcuts: bool = Field(True, description="Use the exact shortcuts; `false` forces Sionna's full path.")
