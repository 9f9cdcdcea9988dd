"""What the terminal and the pages say of edge runs. The folders are a central run's, edited."""

import json
import shutil

import pytest

import otafl_hw as ota
from otafl_hw.reports import charts, labels, tables
from otafl_hw.runs.live_view import LiveView
from tests.runs.parts import tiny

UNAUDITED = dict.fromkeys(("uplink_nmse_db", "senders_nmse_db", "update_nmse_db", "downlink_nmse_db"))


@pytest.fixture(scope="module")
def central(tmp_path_factory):
    return ota.run(tiny(training__rounds=2, network__clients=2), tmp_path_factory.mktemp("run"), report=False)


@pytest.fixture
def edge(central, tmp_path):
    def made(name="run", seed=0, own=(None, None), audit=False, torch=None):
        """own: for each client, the digest of its own data."""
        folder = shutil.copytree(central.folder, tmp_path / name)
        manifest = json.loads(json.dumps(central.manifest))
        manifest["config"] |= {"seed": seed, "edge": {"enabled": True, "audit": audit}}
        del manifest["fingerprint"]["training inputs"], manifest["fingerprint"]["training targets"]
        same = {"torch": manifest["versions"]["torch"]}
        clients = [
            {"size": 45, "own_data": bool(each), "data": each or "all", "versions": same} for each in own
        ]
        clients[1]["versions"] = {"torch": torch} if torch else same
        (folder / "manifest.json").write_text(
            json.dumps(manifest | {"edge": {"run": "0" * 16, "clients": clients}})
        )
        figures = {"estimated_nmse_db": -31.5, "client_network_bytes": 12_345} | ({} if audit else UNAUDITED)
        (folder / "metrics.jsonl").write_text(
            "".join(json.dumps(r | figures) + "\n" for r in central.metrics)
        )
        return ota.load_run(folder)

    return made


def test_the_terminal_shows_the_estimate_as_one_and_names_other_versions_once(edge, capsys):
    run = edge(torch="2.9.0")
    with ota.open_link(tiny(network__clients=2)) as link, LiveView(run.manifest, 0, link) as view:
        for record in run.metrics:
            view.end_round(link.start_round(record["round"]).air, record | {"interfered_bursts": 3}, 1)
    shown = capsys.readouterr().err
    assert shown.count("bursts hit by interference: 3") == 2
    assert shown.count("Versions differ: torch is") == shown.count("2.9.0 at ue1") == 1
    for text in (shown, run.outcome()):
        assert "uplink NMSE unknown, estimated NMSE -31.5 dB" in text and "NMSE exact" not in text
    summary = run.summary()
    assert summary["estimated_nmse_db"] == pytest.approx(-31.5) and summary["client_network_bytes"] == 24_690
    assert {key: summary[key] for key in UNAUDITED} == UNAUDITED


def test_the_page_says_where_the_clients_were(edge):
    page = ota.report([edge(own=("a", None), torch="<2>").folder]).read_text()
    assert "Clients at the edge, on their own data (ue0) or shares" in page and "Not audited" in page
    assert "Estimated NMSE (dB)" in page and ">-31.5<" in page and ">exact<" not in page
    assert ">24690<" in page and "&lt;2&gt; at ue1" in page and "dealt" not in page


def test_a_comparison_with_a_central_run_claims_no_other_data(central, edge):
    runs = [central, edge("a"), edge("b", seed=1), edge("c", audit=True)]
    results = ota.load_results(*(run.folder for run in runs))
    assert results.axes == ["source", "edge.enabled", "edge.audit"] and not results.cautions
    assert "on shares of the experiment's data. Audited" in results.entries[3].cautions[0]
    row = tables.in_words(tables.summary(results), results)[1]
    assert (row["Runs"], row["Uplink NMSE (dB)"], row["Estimated NMSE (dB)"][:6]) == (
        "2",
        "unknown",
        "-31.50",
    )
    assert "estimated_nmse_db" in [chart.y for chart in charts.usual_charts(results)]


def test_runs_on_other_own_data_are_not_pooled(edge):
    runs = [edge(str(seed), seed, own) for seed, own in enumerate([("a", "b"), ("a", "b"), ("a", "c")])]
    results = ota.load_results(*(run.folder for run in runs))
    assert [row["runs"] for row in tables.summary(results)] == [2, 1]
    assert results.cautions[0].endswith("differ in: training data of ue1.")
    as_in_a_study = [entry.fingerprint for entry in results.entries]
    assert labels.by_content([{}] * 3, as_in_a_study)[1]
    assert not labels.by_content([{}] * 2, [as_in_a_study[0], runs[0].manifest["fingerprint"]])[1]
