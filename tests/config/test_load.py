import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otafl_hw.config.keys import by_key
from otafl_hw.config.load import dump_config, load_config, parse_settings, presets
from otafl_hw.config.rules import unmet_needs
from otafl_hw.config.schema import Config
from otafl_hw.storage.reading import parse_yaml, section_in, write_yaml
from phy.errors import InputError

CLEAN = "extends: demo\nseed: 10\nofdm:\n  carrier_hz: 2400000000.0\nuplink:\n  power_dbm: 5\n"
KEYS = [
    f"{name}.{key}" if key else name
    for name, field in Config.model_fields.items()
    for key in [None, *getattr(section_in(field.annotation), "model_fields", ())]
]


def load(folder, content):
    (folder / "x.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(folder / "x.yaml")


@pytest.mark.parametrize("name", [name for name in presets() if not name.startswith("lab-")])
def test_a_preset_loads_and_its_resolved_form_loads_the_same(name, tmp_path):
    config = load_config(name)
    assert load(tmp_path, dump_config(config)).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("2400000000.0", "2.4e9").replace("seed: 10", "seed: 1e1"),
        CLEAN.replace("seed: 10", "seed: 010"),
        "---\n\n" + CLEAN.replace("\n", "  \n\n") + "training:\n  # rounds: 3\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(typed, tmp_path):
    assert load(tmp_path, typed).model_dump() == load(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trainig: {rounds: 3}", "trainig: unknown key; did you mean `training`"),
        ("uplink: {Power_dBm: 3}", "did you mean `power_dbm`"),
        ("rounds: 3", "did you mean `training.rounds`"),
        ("uplink: {scheme: MRC}", "did you mean `mrc`"),
        ("training: {rounds: many}", "training.rounds: .*'many'"),
        ("training: {rounds: yes}", "training.rounds: should be a valid integer"),
        ("training: {rounds: true}", "training.rounds: should be a valid integer, not True"),
        ("network: {ring_m: [true, 9]}", "network.ring_m.0: should be a valid number"),
        ("ofdm: {tones: true}", "ofdm.tones: should be"),
        ("%YAML 1.3\n---\nseed: 1", "version"),
        ("seed: !!int ''", "x.yaml"),
        ("? [1]\n: 2", "line 1: a key should be a name"),
        ("uplink: &x {power_dbm: 1}\ndownlink: {<<: *x, csi: mmse, csi: perfect}", "`csi` is given twice"),
        ("uplink: {codecs: a:B}", "uplink.codecs: should be a valid list"),
        ("uplink: {codecs: [{name: a:B, option: {}}]}", "uplink.codecs.0.option: .*`options`"),
        ("uplink: {codecs: [a:B, {options: {}}]}", "uplink.codecs.1.name: Field required"),
        ("uplink: {power_dbm: .nan}", "uplink.power_dbm"),
        ("uplink: mrc", "uplink: should be a section"),
        ("network: {clients: 0, aps: -1}", "2 problems"),
        ("seed: 1\nseed: 2", "line 2: `seed` is given twice"),
        ("uplink:\n\tscheme: mrc", "line 2.*not tabs"),
        ("", "found nothing"),
        ("extends:\u00a0demo\nseed: 1", "no-break space"),
        ("- a", "key: value"),
        (b"name: caf\xe9", "UTF-8"),
        ("extends: x.yaml", "leads back"),
        ("extends: dmeo", "did you mean `demo`"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
        ("a: " + "[" * 5000, "32 levels"),
        ("a: &a [*a]", "limit"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "200,000 values",
        ),
        pytest.param("#" * 2**21, "1 MiB", id="huge"),
        ("network: {file: missing.npz}", "network.file.*missing.npz"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("preset", "overrides", "key"),
    [
        ("virtual-lab", {"uplink.csi": "perfect"}, "uplink.csi"),
        ("virtual-lab", {"uplink.power_dbm": 11}, "uplink.power_dbm"),
        ("virtual-lab", {"ofdm.tones": 64}, "ofdm.tones"),
        ("virtual-lab", {"ofdm.cyclic_prefix": 8}, "cyclic_prefix"),
        ("virtual-lab", {"backend": "replay"}, "replay.dir"),
        ("paper-cell-free", {"uplink.scheme": "aligned"}, "channel.coherence_symbols"),
        ("paper-cell-free", {"downlink.scheme": "multicast"}, "channel.coherence_symbols"),
        ("paper-beamforming", {"downlink.scheme": "ideal"}, "beams.design"),
        ("demo", {"training.participants": 21, "training.scheduler": "random"}, "training.participants"),
        ("demo", {"network.clients": 3, "network.client_positions_m": [[0, 0]]}, "client_positions_m"),
        ("demo", {"network.ap_positions_m": [[0, 0], [900, 0]]}, "side_m"),
        ("demo", {"network.clients": 10_000, "network.aps": 10_000}, "limit"),
        ("demo", {"record": True}, "record"),
        ("demo", {"downlink.scheme": "multicats"}, "did you mean `multicast`"),
        ("demo", {"beams.design": "joint"}, "beams.design"),
        ("demo", {"data.dir": "digits"}, "data.dir: `mnist-5k` would not read .*data.name: mnist"),
        ("demo", {"data.dir": "digits", "data.name": "mine:load"}, "data.dir: .*data.options"),
        ("demo", {"backend": "replay", "replay": {"dir": "x", "combiner": "aligned"}}, "replay.combiner"),
        ("virtual-lab", {"downlink.power_dbm": 11}, "downlink.power_dbm"),
        ("demo", {"uplink.scheme": "mmse", "uplink.csi": "additive"}, "uplink.csi"),
        ("demo", {"channel.speed_m_s": 3}, "channel.speed_m_s"),
        ("virtual-lab", {"uplink.pilot_boost_db": 12}, "uplink.pilot_boost_db"),
        ("virtual-lab", {"backend": "sionna", "network.clients": 600}, "at most 512"),
    ],
)
def test_what_cannot_work_is_refused_before_it_runs(preset, overrides, key):
    with pytest.raises(InputError, match=key):
        load_config(preset, overrides)


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "b.yaml").write_text("data: {name: mnist, dir: digits}")
    assert load(tmp_path, "extends: base/b.yaml").data.dir == tmp_path / "base" / "digits"
    assert (
        load_config("demo", {"data.name": "mnist", "data.dir": "~/d"}).data.dir
        == Path("~/d").expanduser().resolve()
    )


def test_a_setting_is_not_overruled_by_an_inherited_one():
    base = load_config(
        "paper-cell-free", {"uplink.alpha": 3, "uplink.scheme": "mrc", "uplink.options.whiten": False}
    )
    uplink = load_config(
        base, {"uplink.power_dbm": 0, "uplink.pilot_boost_db": 1, "uplink.scheme": "mmse"}
    ).uplink
    assert (uplink.alpha, uplink.pilot_power_dbm, uplink.options) == (None, None, {})


def test_settings_are_yaml():
    assert parse_settings(["a.b=1e-3", "c=null", "d=[1, 2]", "e=x=y"]) == {
        "a.b": 1e-3,
        "c": None,
        "d": [1, 2],
        "e": "x=y",
    }
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_settings(["rounds"])


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["demo", "virtual-lab"]), st.dictionaries(st.sampled_from(KEYS), values, max_size=2))
def test_any_override_is_refused_or_survives_being_saved(tmp_path, preset, overrides):
    try:
        config = load_config(preset, overrides)
    except InputError as error:
        assert str(error)
    else:
        assert dump_config(load(tmp_path, dump_config(config))) == dump_config(config)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[(word, True) for word in ("yes", "On", "TRUE")],
        *[(word, False) for word in ("no", "OFF", "false")],
        *[(text, text) for text in ("n", "2024-01-02", "2024-13-45", "12:30", "0x1F", "0o7", "08")],
        *[("010", 10), ("1_000", 1000), ("1e6", 1e6), (".5e3", 500.0), ("!!float 1", 1.0)],
        *[("'no'", "no"), ("!!str no", "no"), ("[{deep: off}]", [{"deep": False}])],
    ],
)
def test_an_option_keeps_the_meaning_that_it_had_in_version_1(typed, meant, tmp_path):
    text = f"uplink: {{scheme: a:B, options: {{x: {typed}}}}}"
    configs = [load(tmp_path, text), load(tmp_path, f"%YAML 1.1\n---\n{text}")]
    configs += [load_config("demo", parse_settings([f"uplink.options.x={typed}"]))]
    configs += [load(tmp_path, dump_config(configs[0]))]
    assert [repr(config.uplink.options["x"]) for config in configs] == [repr(meant)] * 4


def test_a_word_is_a_truth_only_where_one_is_wanted(tmp_path):
    config = load(
        tmp_path, "name: no\nnetwork: {wrap: &x off}\nchannel: {static: Yes}\nuplink: {options: {a: *x}}"
    )
    assert (config.name, config.network.wrap, config.channel.static) == ("no", False, True)
    assert config.uplink.options == {"a": False}


@settings(max_examples=300)
@given(
    st.text()
    | st.text("0189._+-:eExo", max_size=5)
    | st.floats(allow_nan=False)
    | st.sampled_from(["no", "=", "<<"])
)
def test_what_is_written_is_read_back(value):
    data = {"options": {str(value): [value]}}
    assert repr(parse_yaml(write_yaml(data).encode(), "x")) == repr(data)


def test_a_config_that_version_1_stored_gives_its_values():
    folder = Path(__file__).parents[1] / "stored" / "format-1"
    stored = by_key(json.loads((folder / "manifest.json").read_text())["config"])
    now = by_key(load_config(folder / "config.yaml").model_dump(mode="json"))
    assert len(stored) > 100 and {key: now[key] for key in stored} == stored


def test_codecs_are_replaced_as_a_list_or_changed_by_place(tmp_path):
    def codecs(*settings):
        config = load_config(tmp_path / "x.yaml", parse_settings(settings))
        return [(codec.name, codec.options) for codec in config.uplink.codecs]

    (tmp_path / "base.yaml").write_text("uplink: {codecs: [a:A, {name: a:B, options: {p: 1, q: 2}}]}")
    load(tmp_path, "extends: base.yaml\nuplink: {scheme: mmse}")
    assert codecs() == [("a:A", {}), ("a:B", {"p": 1, "q": 2})]
    assert codecs("uplink.codecs=[]") == []
    assert codecs("uplink.codecs=[a:C]", "uplink.codecs.0.options.r=no") == [("a:C", {"r": False})]
    assert codecs("uplink.codecs.1.options.q=3") == [("a:A", {}), ("a:B", {"p": 1, "q": 3})]
    assert codecs("uplink.codecs.1.name=a:C") == [("a:A", {}), ("a:C", {})]
    with pytest.raises(InputError, match=r"uplink\.codecs\.2: no such place"):
        codecs("uplink.codecs.2.name=a:C")


@pytest.mark.parametrize(
    ("overrides", "uplink", "downlink", "key"),
    [
        ({"channel.coherence_symbols": 1}, {"sounds": True}, {}, "channel.coherence_symbols: `a:Up`"),
        ({"channel.coherence_symbols": 1}, {}, {"sounds": True}, "channel.coherence_symbols: `a:Down`"),
        ({"uplink.csi": "additive"}, {"needs_mmse_csi": True}, {}, "uplink.csi"),
        ({"beams.design": "joint"}, {"steers": True}, {}, "beams.design"),
        ({"beams.design": "joint"}, {"steers": True}, {"steers": True}, None),
        ({"channel.coherence_symbols": 1, "uplink.csi": "additive"}, {}, {}, None),
        ({"backend": "sionna-waveform", "downlink.power_dbm": 11}, {}, {}, "downlink.power_dbm"),
        ({"backend": "sionna-waveform", "downlink.power_dbm": 11}, {}, {"exact": True}, None),
    ],
)
def test_users_parts_are_refused_by_what_they_declare(overrides, uplink, downlink, key):
    config = load_config("demo", overrides | {"uplink.scheme": "a:Up", "downlink.scheme": "a:Down"})
    nothing = dict.fromkeys(("sounds", "steers", "oracle", "exact", "needs_mmse_csi"), False)
    found = unmet_needs(config, SimpleNamespace(**nothing | uplink), SimpleNamespace(**nothing | downlink))
    assert [line.startswith(key) for line in found] == ([True] if key else [])


def test_ordinary_configs_and_mistakes_import_no_torch():
    program = """
import contextlib, sys
from otafl_hw.config.load import load_config
from otafl_hw.studies.plan import load_plan
from phy.errors import InputError
for name in ("demo", "beamforming", "virtual-lab"):
    load_config(name)
for name in ("paper-cell-free", "paper-beamforming"):
    for mistake in ({"uplink.scheme": "mcr"}, {"sede": 1}, {"faults.min_clients": 99}):
        with contextlib.suppress(InputError):
            load_config(name, mistake)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
