# A frozen DINOv2 with a linear head: the most accurate recipe for little data.
extends: nir_paper
data:
  image_size: 168
  margin: 0.5
  even_draws: true
split:
  val: 0
  balance: true
augment:
  policy: robust
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  head: linear
