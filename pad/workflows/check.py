"""Auditing manifests as training would read them, without importing Lightning."""

from pad.config import Config
from pad.config.data import build_cropper, manifest_of, modality_of
from pad.data.checks.audit import audit
from pad.report.render.text_table import TextTable, show


def check_manifests(config: Config, paths: list[str], title: str) -> list[str]:
    """Print the sample counts under `title`, and the notes. Returns the problems that would stop training."""
    modality, data = modality_of(config), config.data
    modality.check_choices(data.detector, config.augment.policy)
    manifest = manifest_of(config, modality, paths)
    cropper = build_cropper(config, modality, "cpu")
    counts, notes, problems = audit(manifest, cropper, config.split, data.allow, data.frames_per_video)
    table = counts.reset_index().astype(str)
    show([TextTable(title, list(table), table.to_numpy().tolist(), "", counts.index.nlevels)], notes)
    return problems
