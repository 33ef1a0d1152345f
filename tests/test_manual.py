"""The manual's `sh` and `python` blocks, run in reading order on small simulated data."""

import ast
import inspect
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
import timm

from pad.config.run import Run
from pad.models import backbones
from pad.simulate import simulate
from pad.tasks import refusals
from scripts import config_reference, tutorial
from scripts.bench.__main__ import BENCHMARKS
from tests.support import ANY_RANKING, ROOT, TINY

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *(ROOT / link for link in re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", README, re.M))]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_commands_and_examples_work(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        backbones, "_pretrained", lambda name, _, options: timm.create_model(name, **options)
    )  # offline
    monkeypatch.setattr(refusals, "_REFERENCE_BACKBONE", "test_efficientnet")
    simulate("nir", Path("captures"), participants=8, frames=1)
    simulate("nir", Path("other"), participants=4, frames=1, seed=1)
    simulate("mwir", Path("thermal"), participants=5, frames=1)
    for page in [page for page in PAGES if page != tutorial.PAGE]:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
            if re.match(r"# \w+\.(yaml|py)\n", block):
                Path(block.split()[1]).write_text(block)
            elif language == "python":
                exec(block, {})
            elif language == "sh":
                for _, command, *arguments in map(shlex.split, block.splitlines()):
                    small = TINY["mwir" if page.stem == "polarization" else "nir"]
                    settings = {"train": small, "sweep": small, "calibrate": [ANY_RANKING]}
                    cli(command, *arguments, *settings.get(command, ()))
    assert {path.parent.name for path in tmp_path.glob("runs/*/result.json")} == {
        "first",
        "lab",
        "svm",
        "head",
        "tuned",
        "own",
        "notebook",
        "frozen",
        "final",
        "door",
    }


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_tutorial_leads_from_an_empty_folder_to_an_onnx_file(cli, frozen_vit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    offline = "data.detector=none"
    smaller = {
        "simulate": ["--frames", "2"],
        "check": [offline],
        "preview": [offline, "data.image_size=32"],
        "sweep": [*TINY["nir"], *frozen_vit, offline, "sweep.folds=2", "sweep.workers=1"],
        "finalize": ["run.report=false"],
        "calibrate": ["run.report=false", ANY_RANKING],
    }
    printed = {}

    def run(command, *arguments):
        printed[command] = cli(command, *arguments, *smaller.get(command, ())).out
        return printed[command]

    tutorial.followed(page := tutorial.PAGE.read_text(), tmp_path, run)
    assert Run("runs/door").result["calibration"]["from"] == Run("runs/final").identity.id
    assert Path("model.onnx").exists()
    for command in ("sweep", "finalize"):  # the page shows the table that they print today
        for row in printed[command].splitlines()[2:8]:
            assert f"\n{row.partition('  ')[0]}  " in page


def test_the_reference_names_what_is_public_and_nothing_else():
    modules = [".".join(file.relative_to(ROOT).parent.parts) for file in ROOT.glob("pad/**/__init__.py")]
    public = {name: set(names) for name in modules if (names := getattr(import_module(name), "__all__", None))}
    listed = {}
    for section in (ROOT / "docs/python.md").read_text().split("\n## ")[1:]:
        module = import_module(section.partition("\n")[0])
        entries = re.findall(r"`(\w+)(\([^`]*\))?`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.M)))
        listed[module.__name__] = {name for name, _ in entries}
        for name, arguments in entries:
            if arguments:
                named = set(re.findall(r"(?:\(|, )\**([a-z_]\w*)", arguments))
                assert named <= set(inspect.signature(getattr(module, name)).parameters), name
    assert listed == public


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert set(PAGES[1:]) == set(ROOT.glob("docs/*.md"))
    for page in (*PAGES, ROOT / "examples/README.md", ROOT / "CHANGELOG.md"):
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), link


def test_the_architecture_names_every_part():
    table = (ROOT / "docs/architecture.md").read_text().partition("|---|\n")[2].partition("\n\n")[0]
    named = {name.rstrip("/") for name in re.findall(r"`(\w+(?:/|\.py))`", table)}
    assert named == {path.name for path in (ROOT / "pad").iterdir() if not path.name.startswith(("_", "py."))}


def test_the_table_of_keys_is_current():
    assert config_reference.PAGE.read_text() == config_reference.page(), "run `make docs`"


@pytest.mark.parametrize("module", sorted({target.partition(".")[0] for target in BENCHMARKS.values()}))
def test_the_benchmarks_import_only_what_exists(module):
    """Their peers are not installed for tests, so the files are read and not run."""
    tree = ast.parse((ROOT / f"scripts/bench/{module}.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pad"):
            source = __import__(node.module, fromlist=[own.name for own in node.names])
            assert all(hasattr(source, own.name) for own in node.names), node.module
