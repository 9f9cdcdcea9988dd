"""The output of `otafl link`: its figures as text, and as a page."""

from pathlib import Path
from typing import Any

import typer

from otafl_hw.config.schema import Config
from otafl_hw.reports.link_figures import network_map, signal_figures
from otafl_hw.reports.page import cell, write_page
from otafl_hw.reports.style import summary_row
from otafl_hw.runs import notices
from otafl_hw.runs.figures import numbers
from phy.seams.air import client_name

_LABELS = {
    "uplink_nmse_db": "Uplink NMSE (dB)",
    "senders_nmse_db": "Senders' NMSE (dB)",
    "missing_weight": "Missing weight (%)",
    "update_nmse_db": "Update NMSE, after the codecs (dB)",
    "predicted_nmse_db": "Predicted (dB)",
    "estimated_nmse_db": "Estimated from check values (dB)",
    "downlink_nmse_db": "Downlink NMSE, worst client (dB)",
    "difference_from_recorded_db": "Largest change from the recorded estimates (dB)",
    "tx_power_dbm": "Highest client power (dBm)",
    "effective_clients": "Effective clients",
    "signals_added": "Signals that the air added at once",
    "airtime_s": "Airtime a round (s)",
    "link_time_s": "With the waiting (s)",
    "uplink_symbols": "Uplink symbols a round",
    "downlink_symbols": "Downlink symbols a round",
    "sounding_delay_s": "From sounding to data (s)",
    "phase_drift_deg": "Clients' phase drift in that time (degrees)",
    "spoiled_bursts": "Damaged bursts that were accepted",
    "unchecked_bursts": "Bursts that were not checked",
    "interference_db": "Interference over the noise (dB)",
    "interfered_bursts": "Bursts repaired or repeated after interference",
    "trials": "Trials",
}


def print_figures(figures: dict[str, Any]) -> None:
    """Print a link measurement's summary, each client's gain, and any notes."""
    for row in _summary(figures):
        typer.echo(f"{row['Figure']:<49}{cell(row['Value'])}")
    typer.echo("Each client's measured weight over its intended one:")
    rows = _clients(figures)
    width = max(6, *(len(row["Client"]) + 1 for row in rows))
    for row in rows:
        gain, error = row["Gain"], row["Standard error"]
        text = (
            " not scheduled"
            if gain is None
            else f"{gain:6.3f}" + ("" if error is None else f" +- {error:.3f}")
        )
        typer.echo(f"  {row['Client']:<{width}}{text}")
    for note in figures["notes"]:
        typer.echo(f"Note: {note}")
    if figures["link"].get("virtual"):
        typer.echo("The radios were virtual: these figures are simulated.")
    if "page" in figures:
        typer.echo(f"Page: {figures['page']}")


def _summary(figures: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"Figure": title, "Value": x} for title, x in summary_row(numbers(figures), _LABELS).items()]


def _clients(figures: dict[str, Any]) -> list[dict[str, Any]]:
    pairs = zip(figures["client_gains"], figures["client_gain_errors"], strict=True)
    radios = figures["link"].get("radio_of_client")

    def name(client: int) -> str:
        return client_name(client) if radios is None else f"{client} on {client_name(radios[client])}"

    return [
        {"Client": name(client), "Gain": gain, "Standard error": error}
        for client, (gain, error) in enumerate(pairs)
    ]


def write_link_page(path: Path, config: Config, figures: dict[str, Any]) -> Path:
    """Write the HTML page of a link measurement, and return its path."""
    link = figures["link"]
    drawn = {"Network": network_map(link), **signal_figures(figures["diagnostics"])}
    return write_page(
        path,
        f"The link of {config.name}",
        [
            f"Backend {config.backend}. The test updates are half common to all clients, and half each one's own."
        ],
        {"Summary": _summary(figures)},
        {title: figure for title, figure in drawn.items() if figure},
        cautions=notices.of_link(link) + notices.of_unused(figures["unused"]) + figures["notes"],
        details={
            "Measured weight over intended": _clients(figures),
            "Link budget": link.get("link_budget", []),
        },
    )
