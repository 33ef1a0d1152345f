"""The config of `pad check`, whose recipe follows from the manifest's columns. Nothing here imports torch."""

from collections.abc import Iterable

from pad.capture.files import streams_among
from pad.config import Config, load_config
from pad.config.loading import parse_overrides
from pad.data.manifest.manifest import read_captures
from pad.labels import ANGLE_COLUMNS


def load_audit_config(manifest: str, overrides: Iterable[str], bona_fide: str | None) -> tuple[Config, list[str]]:
    """Returns the config and the paths in `manifest`, which is one file or `[A,B]`."""
    settings = ["data.detector=none", *overrides]
    if bona_fide:  # labels are case-insensitive, and the override `None` would mean null
        settings.append(f"data.bona_fide_label={bona_fide.replace('None', 'none')}")
    given, paths = parse_overrides(settings), [manifest]
    if manifest.startswith("[") and manifest.endswith("]"):
        paths = load_config("nir", [f"data.manifest={manifest}"]).data.manifest or paths
    columns = [] if "modality" in given else read_captures(paths[0]).path_columns
    if streams := streams_among(columns):
        settings.insert(0, f"data.streams={','.join(streams)}")
    return load_config("mwir" if columns == ANGLE_COLUMNS or "data.mosaic" in given else "nir", settings), paths
