"""The rules of docs/architecture.md that import-linter does not check."""

import re

from tests.support import ROOT

SOURCES = sorted((ROOT / "pad").rglob("*.py"))


def test_no_package_has_more_than_18_files():
    directories = [path.parent for path in SOURCES]
    assert max(map(directories.count, directories)) <= 18


def test_each_test_directory_mirrors_a_package():
    directories = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    unmatched = {str(path) for path in directories if not (ROOT / "pad" / path / "__init__.py").exists()}
    assert unmatched == {"scripts", "migrations"}  # `scripts/` and `pad/migrations.py`


def test_only_the_migrations_name_an_old_format():
    assert [path.name for path in SOURCES if re.search(r"format[ _][12]\b", path.read_text(), re.I)] == [
        "migrations.py"
    ]
