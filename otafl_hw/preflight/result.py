"""The result of the pre-flight test, and its forms as JSON, as tables for the terminal and as an HTML page."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from otafl_hw.reports.page import cell, write_page

Row = dict[str, Any]
VIRTUAL = "These are virtual USRPs on a simulated air. Nothing here was measured on hardware."


@dataclass
class Preflight:
    """The result of a lab's pre-flight test: its problems, its measurements and its predictions."""

    virtual: bool
    radios: dict[str, Row]
    """For each radio, its `problems` and whatever could be measured."""
    problems: list[str] = field(default_factory=list)
    """The problems that belong to no single radio."""
    notes: list[str] = field(default_factory=list)
    devices: dict[str, Row] = field(default_factory=dict)
    """The self-test of each device, by its first role's name: its counts, and its `problems`."""
    links: list[Row] = field(default_factory=list)
    """For each client and AP, the SNR each way and the delay."""
    oscillator: dict[str, float] = field(default_factory=dict)
    """The measured oscillators, as keys of the config's `impairments`."""
    hosts: dict[str, float] = field(default_factory=dict)
    """The values of the config's `hosts` section as measured, with no margin."""
    values: int = 0
    """The number of values in the model, and so in each update with which the schemes were tried."""
    shortest_lead_time_s: float | None = None
    predicted_nmse_db: dict[str, float] = field(default_factory=dict)
    """Each scheme's NMSE on the lab's simulated twin. `multicast` is the downlink's."""
    measured_nmse_db: dict[str, float] = field(default_factory=dict)
    """The NMSE of the configured schemes, as measured on the radios."""
    clients: dict[str, Row] = field(default_factory=dict)
    """For each edge client, by its radio's name, its `problems` and its facts."""
    page: str | None = None
    twin: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the lab is ready: no radio, client or link has a problem."""
        return not self._complaints()

    def as_json(self) -> Row:
        return {"ok": self.ok, **asdict(self)}

    def _complaints(self) -> list[str]:
        owners = [*self.radios.items(), *self.devices.items(), *self.clients.items()]
        named = [f"{name:<5} {line}" for name, owner in owners for line in owner["problems"]]
        return named + self.problems

    def _tables(self) -> dict[str, list[Row]]:
        def change(radio: Row, key: str) -> str | None:
            proposed = radio.get("proposed", {}).get(key)
            return None if proposed is None else f"{radio[key]['got']:g} -> {proposed:g}"

        radios = [
            {
                "Radio": name,
                "Ready": not radio["problems"],
                "Model": radio.get("model"),
                "Noise (dBFS)": _rounded(max(radio.get("noise_dbfs", ()), default=None), 1),
                "Offset (Hz)": _rounded(radio.get("frequency_offset_hz"), 1),
                "Phase holds (s)": _rounded(radio.get("phase_holds_s"), 2),
                "TX gain (dB)": change(radio, "tx_gain_db"),
                "RX gain (dB)": change(radio, "rx_gain_db"),
            }
            for name, radio in self.radios.items()
        ]
        devices = [
            {
                "Device": ", ".join(self.radios[name]["roles"]),
                "Acked": f"{device['acknowledged']} of {device['bursts']}",
                "Captured": f"{device['whole']} of {device['captures']}",
                "Late": device["faults"].get("late", 0),
                "Underflows": device["faults"].get("underflow", 0),
                "Overflows": device["faults"].get("overflow", 0),
                "Turnaround (ms)": 1e3 * self.hosts["turnaround_s"] if self.hosts else None,
            }
            for name, device in self.devices.items()
        ]
        links = [
            {
                "Client": link["client"],
                "AP": link["ap"],
                "Uplink SNR (dB)": _rounded(link["uplink_snr_db"], 1),
                "Downlink SNR (dB)": _rounded(link["downlink_snr_db"], 1),
                "Delay (samples)": link["delay_samples"],
                "Sent early by": self.radios[link["client"]].get("advance_samples", 0),
            }
            for link in self.links
        ]
        schemes = [
            {
                "Scheme": scheme,
                "Predicted NMSE (dB)": _rounded(self.predicted_nmse_db.get(scheme), 1),
                "Measured NMSE (dB)": _rounded(self.measured_nmse_db.get(scheme), 1),
            }
            for scheme in self.predicted_nmse_db | self.measured_nmse_db
        ]
        clients = [
            {
                "Client": name,
                "Admitted": client["admitted"],
                "Own data": client.get("own_data"),
                "Samples": client.get("size"),
                "Training (s)": _rounded(client["training_s"], 2),
                "Deadline (s)": client["deadline_s"],
            }
            for name, client in self.clients.items()
        ]
        return {
            "Radios, with proposed gains": radios,
            "Self-test": devices,
            "Links": links,
            f"Schemes, on {self.values:,} values": schemes,
            "Clients": clients,
        }

    def _verdict(self) -> str:
        return "The lab is ready." if self.ok else "The lab is not ready:"

    def print(self) -> None:
        """Print the tables, the notes and the verdict to the terminal."""
        console = Console(highlight=False, markup=False, emoji=False)
        for title, rows in self._tables().items():
            if rows:
                table = Table(
                    *rows[0], title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False
                )
                for row in rows:
                    table.add_row(*(Text(cell(value)) for value in row.values()))
                console.print(table)
        files = [f"{kind}: {path}" for kind, path in (("Page", self.page), ("Twin", self.twin)) if path]
        complaints = [f"  {line}" for line in self._complaints()]
        for line in [*[VIRTUAL] * self.virtual, *self.notes, *files, self._verdict(), *complaints]:
            console.print(line, soft_wrap=True)

    def write(self, path: Path, title: str, figures: dict[str, Figure]) -> None:
        """Write the result as an HTML page, and keep its path in `page`."""
        keys = ("address", "serial", "driver", "uhd", "gnuradio", "otafl_hw", "reference_locked", "time")
        facts = [
            {"Radio": name} | {key: radio.get(key) for key in keys} for name, radio in self.radios.items()
        ]
        details: dict[str, list[Row]] = {
            "Versions, locks and time": facts,
            "Oscillators": [self.oscillator] * bool(self.oscillator),
            "Hosts": [self.hosts] * bool(self.hosts),
        }
        cautions = [*[VIRTUAL] * self.virtual, *self._complaints()]
        paragraphs = ["The lab is ready." if self.ok else "The lab is not ready.", *self.notes]
        write_page(path, title, paragraphs, self._tables(), figures, cautions=cautions, details=details)
        self.page = str(path)


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits) + 0.0
