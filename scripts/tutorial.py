"""Follow the tutorial, and rewrite its terminal output and its pictures: `python -m scripts.tutorial [FOLDER]`.

It needs Chromium, and the weights of DINOv2 and YuNet. Work that is already in FOLDER is not done again.
"""

import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw, ImageOps

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


def followed(page: str, folder: Path, pad: Callable[..., str]) -> str:
    """The page, with each `text` block showing what `pad` printed for the `sh` block before it."""
    printed = ""

    def follow(block: re.Match[str]) -> str:
        nonlocal printed
        language, content = block.groups()
        if language == "yaml":  # its first line names the file
            (folder / content.split()[1]).write_text(content)
        elif language == "sh":
            printed = "".join(pad(*shlex.split(line)[1:]) for line in content.splitlines())
        elif language == "text":
            lines = [line.rstrip() for line in printed.splitlines() if line.strip()]
            return "\n".join(["```text", *lines, "```"])
        return block[0]

    return _BLOCK.sub(follow, page)


def draw_pictures(folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    sheet = Image.open(folder / "preview.png").convert("L")
    top = sheet.crop((0, 0, sheet.width, sheet.height // 2))
    _labelled(ImageOps.contain(top, (900, 900))).save(PAGE.parent / "images/tutorial-preview.jpg", quality=80)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 860, "height": 600})
        page.goto((folder / "runs/folds/report.html").as_uri())
        for name, first, last in (
            ("verdict", "h1", ".verdict"),
            ("shortcuts", "h3:text('Shortcuts')", "h3:text('Shortcuts') + div + p"),
        ):
            start, end = (page.locator(selector).bounding_box() for selector in (first, last))
            assert start
            assert end
            height = end["y"] + end["height"] - start["y"]
            shot = page.screenshot(
                full_page=True, clip={"x": 0, "y": start["y"] - 8, "width": 860, "height": height + 16}
            )
            _labelled(Image.open(BytesIO(shot))).save(PAGE.parent / f"images/tutorial-{name}.png", optimize=True)


def _labelled(picture: Image.Image) -> Image.Image:
    """So that a copy of the picture still says what it shows."""
    picture = ImageOps.expand(picture, (0, 0, 0, 28), "white")
    corner = (picture.width - 10, picture.height - 6)
    ImageDraw.Draw(picture).text(corner, "Simulated data", "black", anchor="rd", font_size=16)
    return picture


def main() -> None:
    with TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else temporary).absolute()
        folder.mkdir(parents=True, exist_ok=True)

        def pad(*arguments: str) -> str:
            return subprocess.check_output([sys.executable, "-m", "pad", *arguments], cwd=folder, text=True)

        page = followed(PAGE.read_text(), folder, pad)
        draw_pictures(folder)
        PAGE.write_text(page)


if __name__ == "__main__":
    main()
