"""Maps of where a network looks, for networks whose only cue we know."""

import re
import shutil
from base64 import b64decode

import cv2
import numpy as np
import pytest
import torch

from pad.models import Scorer
from pad.report.gallery import gallery_sections, occlusion_map


@pytest.mark.parametrize("sign", [1, -1])
def test_the_map_is_where_the_network_looks_and_nowhere_else(sign):
    image = torch.rand(3, 60, 60, generator=torch.Generator().manual_seed(0))
    falls = sign * occlusion_map(lambda own: sign * own[:, 1, 8:14, 38:44].std((1, 2)), image)
    row, column = np.unravel_index(int(falls.argmax()), falls.shape)
    assert (8 <= row < 14, 38 <= column < 44, falls.max() > 0.1) == (True, True, True)
    assert falls[30:].abs().max() == falls[:, :20].abs().max() == 0


def test_the_page_colours_that_place(nir_run, monkeypatch):
    def suspicious_of_one_patch(_, images):
        return -(images[:, 0, 18:24, 8:14] - images.mean((2, 3))[..., None]).abs().mean((1, 2))

    monkeypatch.setattr(Scorer, "unguarded", suspicious_of_one_patch)
    for _, url in gallery_sections([nir_run], False)[0].faces:
        picture = cv2.imdecode(np.frombuffer(b64decode(url.partition(",")[2]), np.uint8), cv2.IMREAD_COLOR).astype(int)
        redness = (picture[..., 2] - picture[..., 0])[:, 32:]
        row, column = np.unravel_index(redness.argmax(), redness.shape)
        assert (16 <= row < 26, 6 <= column < 16, redness.max() > 150) == (True, True, True)


def test_the_svm_gets_maps_though_it_has_no_parameters(svm_run, cli, tmp_path):
    folder = shutil.copytree(svm_run.folder, tmp_path / "run")
    cli("report", folder, "--gallery")
    assert min(map(float, re.findall(r"map up to (.*?)\)", (folder / "report.html").read_text()))) > 0
