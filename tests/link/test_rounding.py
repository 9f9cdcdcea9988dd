import otafl_hw as ota
from otafl_hw.runs.training import thread_count


def test_rounding_that_follows_the_thread_count_fails_no_conformance_check():
    settings = {"backend": "sionna-waveform", "uplink.scheme": "mmse", "impairments.converter_bits": 10}
    with thread_count(2):
        findings = ota.check_conformance(ota.load_config("virtual-lab", settings))
    assert [each for each in findings if not each.passed] == []
