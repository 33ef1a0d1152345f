"""Write the tables of docs/configs.md from the schemas."""

from itertools import groupby
from pathlib import Path

import yaml

from pad.config import Config, settings_of
from pad.config.settings import about
from pad.workflows.sweep.spec import SweepOptions

PAGE = Path(__file__).parents[1] / "docs" / "configs.md"
MARK = "<!-- `make docs` writes everything below from the schemas. -->\n"


def page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK.rstrip()]
    for schema in (Config, SweepOptions):
        for section, settings in groupby(settings_of(schema()).items(), lambda item: item[0].rpartition(".")[0]):
            lines += ["", f"### {section or 'top level'}", "", "| key | default | meaning |", "|---|---|---|"]
            for key, default in settings:
                rules = about(schema, key)
                value = yaml.safe_dump([default], default_flow_style=True).strip()[1:-1]
                names = ", ".join(f"`{choice}`" for choice in rules.choices)
                lead = "The names are" if rules.is_component else "One of"
                choices = f" {lead} {names}." if 0 < len(rules.choices) < 12 else ""
                mark = "" if rules.changes_result or schema is SweepOptions else " †"
                lines.append(f"| `{key}`{mark} | `{value}` | {rules.doc}{choices} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
