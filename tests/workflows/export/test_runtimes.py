"""The exported file in onnxruntime, OpenVINO and OpenCV."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnxruntime
import pytest
import timm
import torch

import pad
from pad.polarization import register
from tests.support import assert_same_results, crops_of, train_tiny

SIDE = 100


def in_onnxruntime(file, crops):
    session = onnxruntime.InferenceSession(file)
    return [session.run(None, {"crops": crop[None]}) for crop in crops]


def in_openvino(file, crops, precision="f32"):
    """None if this CPU lacks the precision."""
    openvino = pytest.importorskip("openvino")

    def run():
        core = openvino.Core()
        if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            return None
        model = core.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": precision})
        return [model(crop[None]).to_tuple() for crop in crops]

    # It can leave its thread a signal stack that is freed, and a later test's signal would then crash the process.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def in_opencv(file, crops):
    network, outputs = cv2.dnn.readNetFromONNX(file), []
    for crop in crops:
        network.setInput(crop[None], "crops")
        outputs.append(network.forward(["score", "decision"]))
    return outputs


@pytest.fixture(scope="module")
def mobilenet_run(nir_manifest, tmp_path_factory):
    """The `nir` recipe's own network, with a frozen copy in its guard. Random weights stand for the published ones."""
    folder, name = tmp_path_factory.mktemp("mobilenet"), "mobilenetv3_large_100"
    torch.manual_seed(0)
    network = timm.create_model(name)
    for _ in range(30):  # or its BatchNorm would let every image fade to the same features
        network(torch.randn(4, 3, 32, 32))
    torch.save(network.state_dict(), folder / "weights.pth")
    settings = (f"model.backbone={name}", "model.pretrained=true", f"model.weights={folder}/weights.pth")
    return train_tiny("nir", nir_manifest, folder / "run", *settings, "data.image_size=64", "trainer.max_epochs=1")


def inputs_for(run):
    """Faces, and then two crops that must be refused."""
    crops = [crop.astype(np.float32) for crop in crops_of(run.config.require_manifest(), run.config.data.margin)[::5]]
    crops = [register(torch.from_numpy(crop)).frames.numpy() if len(crop) == 4 else crop for crop in crops]
    crops = [np.stack([cv2.resize(frame, (SIDE, SIDE)) for frame in crop]).round() for crop in crops]
    return [*crops, 0 * crops[0], crops[0].max() * np.broadcast_to(np.arange(SIDE) // 10 % 2, crops[0].shape)]


def with_hot_pixel(face):
    face = face.copy()
    face.flat[face.size // 2 + 40] = np.iinfo(face.dtype).max
    return face


@pytest.mark.parametrize("options", [(), ("--size", SIDE)], ids=["any size", "fixed size"])
@pytest.mark.parametrize("name", ["mobilenet_run", "foundation_run", "mwir_run", "svm_run"])
def test_every_recipe_scores_alike_in_every_runtime(name, options, request, cli, tmp_path):
    run, file = request.getfixturevalue(name), str(tmp_path / "model.onnx")
    cli("export", run.folder, "-o", file, *options)
    crops, predictor = np.float32(inputs_for(run)), pad.load(run.folder, "none")
    faces = [crop.squeeze() for crop in crops_of(run.config.require_manifest(), run.config.data.margin)[::9]]
    faces += [faces[0][..., ::12, ::12], faces[0] // 4, with_hot_pixel(faces[0])]
    assert_same_results(pad.load(file, "none").predict(faces), predictor.predict(faces), 0.02)
    predictor.model.modality.develop = lambda frames: frames  # they are registered already
    results = predictor.predict([crop.astype(predictor.model.depth).squeeze() for crop in crops])
    expected = np.array([result["score"] for result in results], float)
    assert np.isnan(expected[-2:]).all()
    assert np.nanstd(expected) > 0.02
    for runtime in (in_onnxruntime, in_openvino, in_opencv)[: 2 if name == "foundation_run" else 3]:  # see the manual
        scores, decisions = np.reshape(runtime(file, crops), (-1, 2)).T
        np.testing.assert_allclose(scores, expected, atol=0.02, err_msg=runtime.__name__)
        assert decisions.tolist() == [result["decision"] == "bona_fide" for result in results]
    if options:
        assert onnxruntime.InferenceSession(file).get_inputs()[0].shape == [1, crops.shape[1], SIDE, SIDE]
    for score, decision in in_openvino(file, crops, "bf16") or ():
        assert np.isnan(score[0])
        assert not decision[0]


def test_a_size_at_which_every_face_would_be_refused_is_an_error(svm_run, cli, tmp_path):
    assert "would refuse all" in cli("export", svm_run.folder, "-o", tmp_path / "a.onnx", "--size", 16, status=2).err
