"""What a run shows while it trains, in a file and in a terminal."""

import re

import pytest

import otafl_hw as ota
from otafl_hw.runs.radio_table import MAX_ROWS, radio_statuses, radio_table
from otafl_hw.virtual_lab.air import SharedAir
from tests.link.support import Flaky, bench, updates
from tests.runs.parts import TINY, tiny

BENCH = TINY | {"network.aps": 2, "training.rounds": 2}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Makes standard error count as a terminal. Returns a function that reads the rows of the radios' last table."""
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}.items():
        monkeypatch.setenv(name, value)

    def rows():
        table = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().err).rpartition("Margin ms\n")[2]
        return {name: cells for name, *cells in map(str.split, table.splitlines())}

    return rows


def lines(capsys):
    return re.findall(r"^\d\d:\d\d:\d\d round (.*)$", capsys.readouterr().err, re.MULTILINE)


def test_a_file_gets_a_line_for_each_round_retry_and_radio(capsys):
    scheme = Flaky(spoiled=[0, 1], lost={4: 1})  # a round has two sums
    run = ota.run(tiny(training__rounds=3), scheme=scheme, report=False, progress=True)
    first, again, one, lost, two, back, three = lines(capsys)
    assert first == again == "1/3: sent again: on purpose"
    assert (lost, back) == ("2/3: went on without ue1: no usable channel", "3/3: ue1 is back")
    for line, record in zip((one, two, three), run.metrics, strict=True):
        assert line.startswith(f"{record['round']}/3: accuracy {record['test_accuracy']:.1%}, test loss ")
    assert "of the weight missing" in two


def test_a_retry_is_shown_before_its_round_fails_and_its_reason_stays_text(capsys):
    class Failing(ota.schemes.Ideal):
        def send(self, transfer):
            raise ota.schemes.Spoiled("[bold]a[/x] :smile:\n\x1b[2J" + "b" * 200)

    with pytest.raises(ota.LinkError):
        ota.run(tiny(faults__retries=1), scheme=Failing(), report=False, progress=True)
    assert lines(capsys) == ["1/4: sent again: [bold]a[/x] :smile:  [2J" + "b" * 200]


@pytest.mark.parametrize(("radios", "back_in"), [(None, 3), (2, 2)])
def test_a_radio_is_back_only_once_one_of_its_clients_has_sent(radios, back_in, capsys):
    class SkipsOne(ota.Scheduler):
        def select(self, round, trained, updates):
            return [client for client in trained if (round.number, client) != (2, 1)]

    config = tiny(training__rounds=3, network__client_radios=radios)
    ota.run(config, scheme=Flaky(lost={0: 1}), scheduler=SkipsOne(), report=False, progress=True)
    assert [line for line in lines(capsys) if "is back" in line] == [f"{back_in}/3: ue1 is back"]


def test_without_progress_nothing_is_shown(capsys):
    ota.run(tiny(training__rounds=1), scheme=Flaky(spoiled=[0], lost={1: 1}), report=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_shows_the_simulated_radios_and_changes_no_result(terminal):
    config = bench(BENCH, {"clock": "free", "downlink.scheme": "multicast"})
    run = ota.run(config, report=False, progress=True)
    rows = terminal()
    assert list(rows) == ["ue0", "ue1", "ue2", "ue3", "ap0", "ap1"]
    for snr_db, peak_dbfs, _, lock, margin in rows.values():
        assert float(snr_db) > 10 and float(peak_dbfs) < 0 and lock == margin == "-"
    assert all(float(rows[name][2]) for name in ("ue0", "ap1"))  # free clocks are off in frequency
    assert run.metrics == ota.run(config, report=False).metrics


def test_a_terminal_shows_a_labs_locks_and_margins_and_why_a_radio_is_lost(terminal, monkeypatch):
    def start_round(air, index, start=SharedAir.start_round):
        start(air, index)
        if index == 2:
            air.faults["ue1"].add("no-reference")

    monkeypatch.setattr(SharedAir, "start_round", start_round)
    lab = {"network.clients": 2, "network.aps": 1, "faults.on_missing": "proceed", "usrp.timeout_s": 60}
    ota.run(ota.load_config("virtual-lab", BENCH | lab), report=False, progress=True)
    rows = terminal()
    assert re.match("lost: .*10 MHz", " ".join(rows.pop("ue1"))) and sorted(rows) == ["ap0", "ue0"]
    assert all(lock == "yes" and float(margin_ms) > 0 for *_, lock, margin_ms in rows.values())


def test_the_snr_follows_the_channels():
    def snr_db(channel_db):
        with ota.open_link(bench({"channel.snr_db": channel_db, "uplink.scheme": "mmse"})) as link:
            link.aggregate(updates(4))
            return {name: radio["pilot_snr_db"] for name, radio in link.diagnostics()["radios"].items()}

    weak, strong = snr_db(5), snr_db(15)
    assert strong == pytest.approx({name: level + 10 for name, level in weak.items()}, abs=2)


def test_of_many_radios_the_table_has_the_worst():
    names = [f"ue{index}" for index in range(200)]
    facts = {name: {"reference_locked": True, "timing_margin_s": 0.02} for name in names}
    facts["ue150"]["reference_locked"], facts["ue160"]["timing_margin_s"] = False, -0.001
    signals = {name: {"pilot_snr_db": 5 + abs(index - 50.2)} for index, name in enumerate(names)}
    table = radio_table(radio_statuses({"radios": facts}, {"radios": signals}, {"ue199": "no answer"}))
    _, *rows, last = map(str.split, table.splitlines())
    assert len(rows) == MAX_ROWS and last[-2:] == ["200", "radios"]
    assert [row[0] for row in rows[:5]] == ["ue199", "ue150", "ue160", "ue50", "ue51"]
    assert rows[0] == ["ue199", "lost:", "no", "answer"] and rows[1][2:] == ["-", "-", "NO", "20.0"]
