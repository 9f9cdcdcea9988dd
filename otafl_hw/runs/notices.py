"""The notices and cautions about an experiment that the terminal and the reports show. Light to import."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fl.settings import TARGET
from otafl_hw import old_formats
from otafl_hw.storage.folders import flatten
from phy.seams.air import client_name

AUDITED = "Audited: their updates also came by cable, for the exact errors."
UNAUDITED = "Not audited: the exact errors are unknown, and the NMSE is an estimate from the check values."
TRUE_UPDATES = (
    "Epsilon covers the models of this run's rounds, and not this report or the run's folder: their figures, such "
    "as the update NMSE, use the clients' true updates."
)


def one_line(text: str) -> str:
    """Blank the control characters of a text, which may come from a user's part or from another host."""
    return "".join(each if each.isprintable() else " " for each in text)


def of_unused(unused: Mapping[str, str]) -> list[str]:
    """The notices of unused settings, one line for each reason. unused: from `unused_settings`."""
    keys = defaultdict(list)
    for key, reason in unused.items():
        keys[reason].append(key)
    return [f"Left unused: {', '.join(each)} ({reason})" for reason, each in keys.items()]


def of_edited(modules: Sequence[str]) -> list[str]:
    """The notice that some modules were edited after they were imported, if any were."""
    text = (
        f"Edited after Python imported it: {', '.join(modules)}. This run uses the code as it was imported. "
        "For the new code, restart Python, or call importlib.reload."
    )
    return [text] if modules else []


def of_versions(ours: Mapping[str, str], clients: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A line for each library whose version on a client's host is not the controller's."""
    found = []
    for library, own in ours.items():
        hosts = defaultdict(list)
        for name, theirs in clients.items():
            if theirs.get(library, own) != own:
                hosts[theirs[library]].append(name)
        if others := "; ".join(f"{other} at {', '.join(names)}" for other, names in hosts.items()):
            found.append(f"Versions differ: {library} is {own} at the controller; {others}.")
    return found


def of_edge(manifest: Mapping[str, Any]) -> list[str]:
    """The notices of an edge run: whose data it used, whether it was audited, and any differing versions."""
    if "edge" not in manifest:
        return []
    clients = {client_name(n): each for n, each in enumerate(manifest["edge"]["clients"])}
    data, shares = "their own data", "shares of the experiment's data"
    if not (owners := [name for name, each in clients.items() if each["own_data"]]):
        data = shares
    elif len(owners) < len(clients):
        data += f" ({', '.join(owners)}) or {shares}"
    audit = AUDITED if manifest["config"]["edge"]["audit"] else UNAUDITED
    versions = of_versions(manifest["versions"], {name: each["versions"] for name, each in clients.items()})
    return [f"Clients at the edge, on {data}. {audit}", *versions]


def of_link(link: Mapping[str, Any]) -> list[str]:
    """The cautions about a link, such as that its radios were virtual or uncalibrated. link: from `describe()`."""
    cautions = []
    if link.get("virtual"):
        cautions.append("The radios were virtual: these figures are simulated, not measured.")
    radios = flatten(link.get("radios", {}))
    if any(key.endswith("calibrated") and not value for key, value in radios.items()):
        cautions.append("Not all radios are calibrated: powers and energies are nominal.")
    return cautions + list(link.get("notes", []))


def of_checks(config: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> list[str]:
    """The cautions about bursts that were accepted although damaged, or that could not be checked for damage."""
    links = f"`{config['uplink']['scheme']}`"
    if (downlink := config["downlink"]["scheme"]) != "ideal":
        links += f" with `{downlink}`"
    texts = {
        "spoiled_bursts": f"Damaged bursts were accepted under {links}. The errors count them.",
        "unchecked_bursts": f"Unchecked: {links}. A scheme that is not linear, or predicts no error, is never sent "
        "again or stopped for damage. Compare it with others under faults.on_spoiled: accept.",
    }
    return [text for name, text in texts.items() if any(record.get(name) for record in records)]


def of_privacy(manifest: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    """The caution that a logged epsilon does not cover the report, unless the run had unaudited edge clients."""
    seen = "edge" not in manifest or manifest["config"]["edge"]["audit"]
    return [TRUE_UPDATES] if seen and any("epsilon" in record for record in metrics) else []


def of_budgets(manifest: Mapping[str, Any], metrics: Sequence[Mapping[str, Any]]) -> list[str]:
    """A caution for each budget of `training.until` on a cost that no round has charged."""
    budgets = manifest["config"]["training"].get("until", {}).keys() - {TARGET}
    idle = [cost for cost in sorted(budgets) if metrics and not any(cost in record for record in metrics)]
    return [
        f"training.until.{cost}: nothing charged this cost, so its budget had no effect." for cost in idle
    ]


def of_run(manifest: Mapping[str, Any], metrics: list[dict[str, Any]]) -> list[str]:
    """All the notices of a run, apart from those of its link."""
    found = of_edge(manifest) + manifest.get("notes", []) + of_unused(manifest.get("unused", {}))
    found += of_edited(manifest.get("edited", []))
    found += of_checks(manifest["config"], metrics) + of_privacy(manifest, metrics)
    found += of_budgets(manifest, metrics)
    found += [f"Resumed after round {c['after_round']}: {c['change']}" for c in manifest.get("changes", [])]
    return found + old_formats.round_cautions(metrics)
