"""The fast products and the main directions, against NumPy."""

import numpy as np
import pytest
import torch

from pad.ops.functional import linear, main_directions


@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 3, 7), (0, 7)])
@pytest.mark.parametrize("learns", [False, True])
def test_linear_is_the_plain_product_for_any_layout(shape, learns):
    rng = np.random.default_rng(0)
    inputs, weight, bias = (rng.normal(size=own).astype("f4") for own in (shape[::-1], (7, 4), (4,)))
    tensors = [torch.from_numpy(own).requires_grad_() for own in (inputs.T, weight.T, bias)]
    with torch.set_grad_enabled(learns):
        result = linear(*tensors)
    np.testing.assert_allclose(result.detach(), inputs.T @ weight + bias, atol=1e-5)
    assert result.requires_grad == learns


@pytest.mark.parametrize(("count", "width"), [(200, 300), (300, 20), (12, 300)])
@torch.no_grad()
def test_main_directions_are_those_of_the_singular_value_decomposition(count, width):
    rows = np.random.default_rng(0).normal(size=(count, width)) / np.arange(1, width + 1)
    state = torch.get_rng_state()
    variances, directions = main_directions(torch.tensor(rows).float(), 24, rounds=3)
    _, lengths, axes = np.linalg.svd(rows)
    np.testing.assert_allclose(variances[:8], lengths[:8] ** 2, rtol=1e-3)
    np.testing.assert_allclose(np.abs((directions[:4].numpy() * axes[:4]).sum(1)), 1, atol=1e-3)
    np.testing.assert_allclose(directions @ directions.T, np.eye(len(directions)), atol=1e-5)
    assert torch.equal(state, torch.get_rng_state())
