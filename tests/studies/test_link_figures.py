"""A study of links keeps what the parts logged and charged, and can draw it."""

from pytest import approx

import otafl_hw as ota

STUDY = """
measure: link
trials: 4
set: {network: {clients: 2, aps: 2}, model.name: linear, training.scheduler: "%s:Counting"}
vary: {uplink.power_dbm: [0, 10]}
figures: [{x: bits, y: number}, {x: airtime_s, y: uplink_nmse_db}]
"""


class Counting(ota.Scheduler):
    def invite(self, round):
        if round.number % 2:
            round.log(number=round.number, sizes=[round.number, 0])
            round.charge(bits=100)
        return [0, 1]


def test_they_are_means_over_the_trials(tmp_path, in_process):
    (tmp_path / "study.yaml").write_text(STUDY % __name__)
    runs = ota.sweep(tmp_path / "study.yaml", tmp_path / "out").runs
    assert list(runs.number) == approx([2, 2]) and list(runs.bits) == approx([50, 50])
    assert len(list((tmp_path / "out").glob("figure-*.pdf"))) == 2
    assert "bits (mean)" in (tmp_path / "out" / "summary.tex").read_text()
