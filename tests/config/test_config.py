import subprocess
import sys

import pytest

from pad.config import Config, load_config, recipe_names, settings_of, to_yaml
from pad.config.loading import stored_config
from pad.errors import PadError
from pad.workflows.sweep.spec import SweepOptions, read_spec
from tests.support import shared


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_printed_recipe_reads_back_the_same(recipe, cli, tmp_path):
    assert recipe in cli("config").out
    overrides = ["data.name=007", "trainer.limit_train_batches=1", "eval.severities=[1,2]"]
    (tmp_path / "copy.yaml").write_text(cli("config", recipe, *overrides).out)
    assert to_yaml(load_config(tmp_path / "copy.yaml")) == to_yaml(load_config(recipe, overrides))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_extend_each_other_and_the_later_value_wins(encoding, tmp_path):
    (tmp_path / "lab.yaml").write_text("extends: mwir_svm\nseed: 1\ndata:\n  name: 007\n")
    text = "extends: lab.yaml\r\nSeed: 2\r\noptim.lr: 1e-4\r\nsplit:\r\n  hold_out_attack: café\r\naugment:\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "mine.yaml", ["split.seed=3", "split.seed=4", "wandb.mode=Disabled"])
    assert (config.model.backbone, config.seed, config.split.seed, config.optim.lr) == ("block_svm", 2, 4, 1e-4)
    assert (config.data.name, config.split.hold_out_attack, config.wandb.mode) == ("007", "café", "disabled")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.bach_size=8", "Did you mean 'data.batch_size'"),
        ("batch_size=8", "Did you mean 'data.batch_size'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("data=8", "is a section"),
        ("data.batch_size=many", "data.batch_size='many' has the wrong type"),
        ("data.batch_size=1.5", "wrong type"),
        ("data.batch_size=", "wrong type"),
        ("trainer.limit_val_batches=half", "wrong type"),
        ("eval.severities=[a]", "wrong type"),
        ("optim.lr=nan", "out of range"),
        ("data.image_size=99999", "from 16 to 1024"),
        ("augment.policy=mixd", "Did you mean 'mixed'"),
        ("augment.noises=[blurr]", "Did you mean 'blur'"),
        ("modality=", "modality is empty"),
        ("trainer.fast_dev_run=x", "or a count"),
        ("split.fold=2", "does not exist"),
        ("data.rotate=45", "quarter turn"),
        ("eval.criterion=apcer=5", "not a threshold criterion"),
        ("data.name=${nowhere}", "data.name"),
        ("seed", "key=value"),
    ],
)
def test_a_wrong_setting_is_one_message(cli, override, message):
    assert message in cli("train", "nir", override, status=2).err


BOMB = "seed: [&a0 [1, 1], " + ", ".join(f"&a{i + 1} [*a{i}, *a{i}]" for i in range(60)) + "]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: a.yaml", "in a circle"),
        ("extends: nri", "neither a file nor"),
        ("data:\n\tname: x", "line 2"),
        ('data:\n  manifest: "C:\\Users\\x"', "single quotes"),
        ("", "holds no settings"),
        ("- seed", "holds no settings"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        (BOMB, "not a nested one"),
        ("#" * (2 << 20), "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_file_is_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(PadError, match=message):
        load_config(tmp_path / "a.yaml")


def test_repeated_section_is_rejected():
    with pytest.raises(PadError, match=r"repeated-key.yaml: the key 'optim' is set twice, on lines 2 and 6"):
        load_config(shared("failing/repeated-key.yaml"))


@pytest.mark.parametrize(
    ("read", "text", "key"),
    [
        (load_config, "optim:\n  lr: 1\n  'lr': 2", "lr"),
        (load_config, "seed: 1\nOptim: {lr: 1}\noptim: {warmup: 0}", "optim"),
        (load_config, "seed: 1\noptim.lr: 1\noptim: {LR: 2}", "optim.lr"),
        (load_config, "model.network: {class_path: a.B, init_args: {\n  width: 1,\n  width: 2}}", "width"),
        (read_spec, "arms:\n  a: {optim.lr: 1}\n  a: {optim.lr: 2}\nbase: nir", "a"),
        (read_spec, "grid:\n  optim.lr: [1]\n  optim: {lr: [2]}\nbase: nir", "optim.lr"),
        (read_spec, "base: nir\nfolds: 2\nsweep.folds: 3", "sweep.folds"),
        (read_spec, "base: nir\nfolds: 2\nsweep: {folds: 3}", "sweep.folds"),
    ],
)
def test_repeated_key_is_rejected_in_any_spelling(read, text, key, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(PadError, match=f"the key '{key}' is set twice, on lines 2 and 3"):
        read(tmp_path / "a.yaml")


def test_repeated_key_in_an_override_is_rejected():
    with pytest.raises(PadError, match=r"model.network: the key 'class_path' is set twice.* columns 2 and 19"):
        load_config("nir", ["model.network={class_path: a.B, class_path: a.C}"])


def test_aliases_and_case_sensitive_names_are_not_repeated_keys(tmp_path):
    (tmp_path / "a.yaml").write_text("base: nir\narms:\n  a: &shared {optim.lr: 1}\n  A: *shared")
    assert [variant.arm for variant in read_spec(tmp_path / "a.yaml").variants] == ["a", "A"]


def test_none_is_null_for_every_optional_key(tmp_path):
    keys = [key for key, default in settings_of(Config()).items() if default is None] + [
        "trainer.check_val_every_n_epoch"
    ]
    (tmp_path / "a.yaml").write_text("extends: nir_paper\n" + "".join(f"{key}: None\n" for key in keys))
    for config in (load_config("nir_paper", [f"{key}=None" for key in keys]), load_config(tmp_path / "a.yaml")):
        assert {key: settings_of(config)[key] for key in keys} == dict.fromkeys(keys)
    keys = [key for key, default in settings_of(SweepOptions()).items() if default is None]
    options = settings_of(read_spec("backbones", [f"{key}=None" for key in keys]).options)
    assert [key for key in keys if options[key] is not None] == ["sweep.baseline"]  # it becomes the first arm


def test_none_in_a_component_is_null_and_quoted_none_is_text(tmp_path):
    text = "data: {name: 'None', detector: None}\nmodel.network: {class_path: a.B, init_args: {x: None, y: 'None'}}"
    (tmp_path / "a.yaml").write_text(text)
    (tmp_path / "b.yaml").write_text(to_yaml(load_config(tmp_path / "a.yaml")))
    config = load_config(tmp_path / "b.yaml", ["model.network.init_args.z=None"])
    assert (config.data.name, config.data.detector) == ("None", "none")
    assert config.model.network["init_args"] == {"x": None, "y": "None", "z": None}


def test_none_in_a_stored_config_stays_text(tmp_path):
    """Earlier releases wrote that text without quotes."""
    (tmp_path / "config.yaml").write_text("data:\n  name: None\n")
    (tmp_path / "run.json").write_text("{}")
    assert [read(tmp_path / "config.yaml").data.name for read in (stored_config, load_config)] == ["None", "None"]


def test_light_commands_do_not_import_torch():
    modules = "pad.cli, pad.config, pad.workflows.sweep.spec, pad.data.indexing.indexer, pad.report.run"
    modules += ", pad.config.audit, pad.workflows.metrics, pad.workflows.compare, pad.workflows.report"
    modules += ", pad.workflows.sweep.worker"  # or a worker's threads would be set before its cores
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
