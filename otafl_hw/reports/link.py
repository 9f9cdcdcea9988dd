"""`otafl link`: the figures as text, and as a page."""

from pathlib import Path
from typing import Any

import typer

from otafl_hw.config.schema import Config
from otafl_hw.measure import measure_link
from otafl_hw.storage.folders import is_unused, new_folder, write_json
from phy.errors import InputError
from phy.seams.air import client_name

_LABELS = {
    "uplink_nmse_db": "Uplink NMSE (dB)",
    "predicted_nmse_db": "Predicted (dB)",
    "downlink_nmse_db": "Downlink NMSE, worst client (dB)",
    "difference_from_recorded_db": "Largest change from the recorded estimates (dB)",
    "tx_power_dbm": "Highest client power (dBm)",
    "effective_clients": "Effective clients",
    "airtime_s": "Airtime a round (s)",
    "sounding_delay_s": "From sounding to data (s)",
    "phase_drift_deg": "Clients' phase drift in that time (degrees)",
    "trials": "Trials",
}


def measure_into(config: Config, trials: int, out: Path | None, page: bool) -> dict[str, Any]:
    """Measure, and keep the figures and the page in `out`. With `page`, a new folder stands in for it."""
    if out and not is_unused(out):
        raise InputError(f"{out} is not empty; choose another with --out")
    recording = config.record and config.backend != "replay"
    if recording:
        out = out or new_folder(f"link-{config.name}")
    figures = measure_link(config, trials, record_dir=out / "recordings" if out and recording else None)
    if out or page:
        out = out or new_folder(f"link-{config.name}")
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "link.json", figures)
        figures["page"] = str(_write_page(out / "link.html", config, figures))
    return figures


def print_figures(figures: dict[str, Any]) -> None:
    for row in _summary(figures):
        typer.echo(f"{row['Figure']:<49}{row['Value']:.4g}")
    typer.echo("Each client's measured weight over its intended one:")
    for row in _clients(figures):
        typer.echo(f"  {row['Client']:<6}{row['Gain']:6.3f} +- {row['Standard error']:.3f}")
    for note in figures["notes"]:
        typer.echo(f"Note: {note}")
    if figures["link"].get("virtual"):
        typer.echo("The radios were virtual: these figures are simulated.")
    if "page" in figures:
        typer.echo(f"Page: {figures['page']}")


def _summary(figures: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"Figure": label, "Value": figures[key]}
        for key, label in _LABELS.items()
        if figures.get(key) is not None
    ]


def _clients(figures: dict[str, Any]) -> list[dict[str, Any]]:
    pairs = zip(figures["client_gains"], figures["client_gain_errors"], strict=True)
    return [
        {"Client": client_name(client), "Gain": gain, "Standard error": error}
        for client, (gain, error) in enumerate(pairs)
    ]


def _write_page(path: Path, config: Config, figures: dict[str, Any]) -> Path:
    from otafl_hw.reports import signals
    from otafl_hw.reports.page import write_page
    from otafl_hw.reports.single import link_cautions, network_map

    link = figures["link"]
    drawn = {"Network": network_map(link), **signals.figures(figures["diagnostics"])}
    return write_page(
        path,
        f"The link of {config.name}",
        [
            f"Backend {config.backend}. The test updates are half common to all clients, and half each one's own."
        ],
        {"Summary": _summary(figures)},
        {title: figure for title, figure in drawn.items() if figure},
        cautions=link_cautions(link) + figures["notes"],
        details={
            "Measured weight over intended": _clients(figures),
            "Link budget": link.get("link_budget", []),
        },
    )
