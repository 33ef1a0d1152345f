import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pad.config import load_config
from pad.config.data import modality_of
from pad.errors import PadError
from pad.models import GradientBlockMaxHead, Scorer, gradient_block_max
from pad.models.levels import PolarizationLevels
from tests.support import task_of, tiny, train_tiny, weights_of


def scorer_of(config, pretrained=False):
    config.model.pretrained = pretrained
    return Scorer(modality_of(config).make_levels(), task_of(config).network)


def papers_loop(image, size, stride, threshold, c1, c2):
    height, width = image.shape

    def at(y, x):
        return image[min(max(y, 0), height - 1), min(max(x, 0), width - 1)]

    h = np.zeros(image.shape)
    for y, x in np.ndindex(image.shape):
        g = np.sqrt((at(y, x - 2) - at(y, x + 2)) ** 2 + (at(y - 2, x) - at(y + 2, x)) ** 2)
        h[y, x] = c1 * g if g < threshold else c2 * g
    starts = [range(0, side - size + 1, stride) for side in image.shape]
    return [h[y : y + size, x : x + size].max() for y in starts[0] for x in starts[1]]


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from([5, 77, 150]),
    st.sampled_from([0, 0.07, 3]),
    st.integers(0, 99),
)
def test_features_are_the_papers(size, stride, threshold, c1, seed):
    image = np.random.default_rng(seed).integers(0, 120, (17, 21))
    features = gradient_block_max(torch.tensor(image, dtype=torch.uint8)[None, None], size, stride, threshold, c1)
    np.testing.assert_allclose(features[0], papers_loop(image, size, stride, threshold, c1, 2.5), rtol=1e-6)


def test_the_defaults_are_the_papers_and_t_itself_is_amplified():
    image = torch.zeros(1, 1, 196, 196)
    image[..., 20, 20], image[..., 20, 48] = 77, 76
    features = gradient_block_max(image)
    assert features.shape == (1, 196)
    assert features[0, [15, 17]].tolist() == pytest.approx([2.5 * 77, 0.07 * 76])


def test_the_head_converges_to_the_hard_features():
    images = torch.rand(4, 1, 56, 56, generator=torch.manual_seed(0)) * 68
    gaps = [
        (GradientBlockMaxHead(temperature=t)(images) - gradient_block_max(images)).abs().mean() for t in (8, 1, 1e-4)
    ]
    assert gaps[0] > gaps[1] > 1e-4 > gaps[2]


def test_the_heads_gradients_are_right_and_finite_on_flat_images():
    head = GradientBlockMaxHead(4).double()
    images = (100 * torch.rand(2, 1, 8, 8, dtype=torch.float64, generator=torch.manual_seed(0))).requires_grad_()
    factors = torch.full((3,), 0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, f: torch.func.functional_call(head, {"log_factors": f}, x), (images, factors)
    )
    flat = torch.full((1, 1, 8, 8), 9.0, dtype=torch.float64, requires_grad=True)
    head(flat).sum().backward()
    assert torch.cat([flat.grad.flatten(), head.log_factors.grad]).isfinite().all()


@pytest.mark.parametrize("freeze", [0, 1])
def test_freezing_holds_the_gate_and_leaves_the_classifier_to_learn(freeze, mwir_manifest, tmp_path):
    overrides = (f"model.freeze={freeze}", "split.test=0.25")
    before = task_of(tiny("mwir", mwir_manifest, *overrides)).network.state_dict()
    after = weights_of(train_tiny("mwir", mwir_manifest, tmp_path, *overrides))
    unchanged = {name for name, value in before.items() if torch.equal(value, after[f"network.{name}"])}
    assert unchanged == ({"head.start", "head.log_factors"} if freeze else {"head.start"})


@pytest.mark.parametrize("side", [100, 200])
def test_dolp_is_scaled_by_the_face_inside_its_rim_however_much_room_is_around_it(side):
    places = torch.arange(side) - (side - 1) / 2
    area_within = (places[:, None] ** 2 + places**2) / 48**2  # as a share of the face's
    is_face = area_within < 1
    level, degree = torch.where(is_face, 8000.0, 6000.0), is_face * 0.04 * area_within
    frames = torch.stack([level * (1 + degree), level, level * (1 - degree), level])
    (levels := PolarizationLevels()).fit(torch.stack([frames, 1.5 * frames]))
    assert (levels.offset.item(), levels.scale.item()) == (0, pytest.approx(0.04 * 0.75, rel=0.01))


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_the_svms_tensors_decide_as_scikit_learn_does(kernel):
    config = load_config("mwir_svm", [f"model.svm_kernel={kernel}", "model.svm_c=3"])
    svm, restored = (scorer_of(config).network for _ in range(2))
    images, labels = torch.rand(60, 1, 56, 56, generator=torch.manual_seed(0)) * 0.3, torch.arange(40) % 3 == 0
    features = svm.features(images)
    svm.fit(features[:40], labels, balance_classes=True)
    restored.load_state_dict(svm.state_dict())
    reference = make_pipeline(StandardScaler(), SVC(C=3, kernel=kernel, class_weight="balanced")).fit(
        features[:40].double(), labels
    )
    np.testing.assert_allclose(restored(images)[:, 0], reference.decision_function(features.double()), atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("nir", []),
        ("nir", ["model.noise_head=true"]),
        ("nir", ["model.backbone=vit_tiny_patch16_224"]),
        ("mwir", []),
        ("mwir", ["data.representation=stokes", "data.scaling=per_image"]),
        ("mwir", ["data.representation=s0", "model.backbone=resnet10t"]),
    ],
)
def test_every_model_starts_calm_and_scores_samples_apart(recipe, overrides):
    torch.manual_seed(0)
    scorer = scorer_of(load_config(recipe, ["data.image_size=64", "model.freeze=0", *overrides]))
    crops = 0.25 + torch.rand(4, 4 if recipe == "mwir" else 1, 64, 64) / 4
    scorer(crops).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in scorer.parameters())
    assert scorer(crops).abs().max() < 2
    torch.testing.assert_close(scorer.eval()(crops), torch.cat([scorer(crop[None]) for crop in crops]))


def test_pretrained_weights_are_loaded_or_missed_loudly(tmp_path):
    with pytest.raises(PadError, match=r"model\.weights=FILE.*model\.pretrained=false"):
        scorer_of(load_config("nir", ["model.backbone=test_efficientnet"]), pretrained=True)
    source = timm.create_model("test_efficientnet")
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    config = load_config("nir", ["model.backbone=test_efficientnet", f"model.weights={tmp_path}/w.safetensors"])
    stem = scorer_of(config, pretrained=True).network.backbone.conv_stem.weight
    torch.testing.assert_close(stem, source.conv_stem.weight.sum(1, keepdim=True))
