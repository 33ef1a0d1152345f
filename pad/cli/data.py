"""Commands that make, check and show data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pad.cli.arguments import ConfigName, Overrides
from pad.errors import PadError

BonaFide = Annotated[str | None, Option(help="The label that means bona fide; every other is then an attack.")]
ImageOutput = Annotated[Path, Option("--output", "-o", help="A PNG, JPEG, PDF or SVG file.")]


def simulate(
    modality: Annotated[str, Argument(help="nir or mwir.")],
    folder: Annotated[Path, Argument(metavar="DIR")],
    participants: Annotated[int, Option(min=1, max=10_000)] = 30,
    frames: Annotated[
        int | None, Option(min=1, max=10_000, help="For each participant and presentation: 12 for NIR, 6 for MWIR.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write simulated captures and DIR/manifest.csv."""
    from pad.simulate import simulate

    print(f"Wrote {simulate(modality.lower(), folder, participants, frames, seed)}")


def index(
    root: Path,
    pattern: Annotated[
        list[str] | None,
        Option(help="Such as '{label}/{participant}/*.jpg'. {angle} and {stream} group a capture's files. Repeatable."),
    ] = None,
    lists: Annotated[
        list[str] | None,
        Option("--list", metavar="SPLIT=FILE", help="An official list; FILE@FOLDER says where its paths start."),
    ] = None,
    output: Annotated[Path, Option("--output", "-o")] = Path("manifest.csv"),
    bona_fide: BonaFide = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a label, such as 2=print.")] = None,
    skip_missing: Annotated[
        bool, Option("--skip-missing", help="Leave out what a list names and the folder lacks. Results say how many.")
    ] = False,
) -> None:
    """Make a manifest from the names of folders and files, or from a data set's list files."""
    from pad.data.indexing.indexer import index_folder, summary

    if any("=" not in pair for pair in rename or ()):
        raise PadError("--rename takes OLD=NEW, such as --rename 2=print.")
    renames = dict(pair.split("=", 1) for pair in rename or ())
    rows = index_folder(root, pattern or (), output, bona_fide, renames, lists or (), skip_missing)
    print(f"Wrote {output}: {summary(rows)}")


def check(
    manifest: Annotated[str, Argument(help="A CSV file, or several as [A,B].")],
    overrides: Overrides = None,
    bona_fide: BonaFide = None,
) -> None:
    """Audit a manifest: counts, faces found, leaks, copies, levels and unreadable files."""
    from pad.config.audit import load_audit_config

    config, paths = load_audit_config(manifest, overrides or (), bona_fide)
    from pad.workflows.check import check_manifests

    if problems := check_manifests(config, paths, title=manifest):
        raise PadError("\n".join(["Restore the files, or correct the rows:", *problems]))
    print("No problems found.")


def preview(config: ConfigName, overrides: Overrides = None, output: ImageOutput = Path("preview.png")) -> None:
    """Draw your faces under each noise, or each step of the MWIR pipeline."""
    from pad.config import load_config

    settings = load_config(config, overrides or ())
    check_picture(output)
    from pad.workflows.plots import write_preview

    write_preview(settings, output)
    print(f"Wrote {output}")


def difference(
    config: ConfigName,
    overrides: Overrides = None,
    by: Annotated[str | None, Option(help="A manifest column to split by, such as temperature.")] = None,
    output: ImageOutput = Path("difference.png"),
) -> None:
    """Tabulate and plot the MWIR paper's D for each person."""
    from pad.config import load_config

    settings = load_config(config, overrides or ())
    check_picture(output)
    from pad.workflows.plots import report_differences

    report_differences(settings, by, output)
    print(f"Wrote {output}")


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise PadError(f"{path} is not a picture's name. End it in .png, .jpg, .pdf or .svg.")
