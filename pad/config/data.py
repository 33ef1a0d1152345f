"""From a config to its modality, manifest and cropper, without importing Lightning."""

from functools import partial

from pad.capture.cropper import Cropper
from pad.capture.cropping import Cropping
from pad.config import Config
from pad.data.manifest.joining import Paths
from pad.data.manifest.manifest import Manifest
from pad.data.splits.groups import read_grouped_manifest
from pad.modalities import build_modality
from pad.modalities.base import Modality
from pad.models.detectors import build_detector


def modality_of(config: Config) -> Modality:
    return build_modality(config.modality, config.camera_options(), config.code_folders)


def manifest_of(config: Config, modality: Modality, paths: Paths | None = None) -> Manifest:
    """The config's manifests, or those at `paths`, as the modality reads them and with a group for each row."""
    paths, data = paths or config.require_manifest(), config.data
    return read_grouped_manifest(paths, modality, config.split, data.bona_fide_label, data.name)


def build_cropper(config: Config, modality: Modality, device: str) -> Cropper:
    """One whose crops also have what the checks of a data set need."""
    detector = partial(build_detector, device=device)
    return Cropper(modality, Cropping(**config.cropping), detector, config.data.workers, describes=True)
