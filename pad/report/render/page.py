"""One self-contained HTML page, with its figures saved as PDF beside it."""

import re
from base64 import b64encode
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from jinja2 import StrictUndefined, Template

from pad.report.render.elements import Card, Section, Verdict
from pad.report.render.figures import encoded
from pad.utils.console import say
from pad.utils.files import write_whole

_FACE_URL = re.compile(rb'src="(data:image/png;base64,[^"]*)"')  # plots are SVG


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


class Page(NamedTuple):
    """The variables of `page.html`."""

    title: str
    subtitle: str
    verdict: Verdict
    notes: Sequence[str]
    sections: Sequence[Section]
    headline: Sequence[Card] = ()

    def write(self, directory: Path) -> Path:
        images, path = {}, directory / "report.html"
        for section in self.sections:
            for name, (_, figure) in section.figures.items():
                images[name] = data_url(encoded(figure, "svg"), "svg+xml")
                write_whole(directory / "figures" / f"{name}.pdf", encoded(figure, "pdf"))
        source = Path(__file__).with_name("page.html").read_text("utf-8")
        template = Template(source, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        content = template.render(self._asdict(), images=images).encode()
        _back_up_gallery(path, content)
        write_whole(path, content)
        return path


def _back_up_gallery(path: Path, new_page: bytes) -> None:
    """Copy the page at `path` if it shows faces that `new_page` lacks. Their source images may no longer exist."""
    old_page = path.read_bytes() if path.exists() else b""
    faces = set(_FACE_URL.findall(old_page))
    if faces.issubset(_FACE_URL.findall(new_page)):
        return
    for number in count(1):
        backup = path.with_stem(f"{path.stem}-gallery{number if number > 1 else ''}")
        if not backup.exists():
            write_whole(backup, old_page)
        if faces.issubset(_FACE_URL.findall(backup.read_bytes())):
            say(f"The previous {path.name} had a gallery, and is kept as {backup}. That file shows faces.")
            return
