"""A released checkpoint can hold a pickled network or modality, which refers to pad's modules by their old paths."""

from pathlib import Path

import pytest
import torch

from pad.checkpoints.parts import restore_modality


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("pad.data.readers", "Stream"),
        ("pad.augment.modules", "RandomNoise"),
        ("pad.modalities.treatment", "Treatment"),
        ("pad.modalities.streams", "Stream"),
        ("pad.models.stored", "_take_stored_shapes"),
        ("pad.polarization.mosaic", "demosaic"),
        ("pad.polarization.registration", "RegistrationError"),
        ("pad.polarization.registration", "register"),
        ("pad.data.images", "read_image"),
        ("pad.modalities.mwir", "FrameNoise"),
        ("pad.models.backbones", "_in_float32"),
        ("pad.models.foundation", "_by_fast_product"),
    ],
)
def test_a_pickled_global_of_a_release_is_found(module, name):
    pickled = torch.frombuffer(bytearray(f"c{module}\n{name}\n.".encode()), dtype=torch.uint8)
    described = {"class_path": "script.Camera", "pickle": pickled, "files": {}}
    assert restore_modality(described, Path("model.ckpt"), trust_code=True).__name__ == name
