# MobileNetV3 on near-infrared faces, with the training that did best on small real data sets.
extends: nir_paper
data:
  margin: 0.5
  even_draws: true
split:
  val: 0.12
  balance: true
augment:
  policy: robust
model:
  freeze: 2
optim:
  label_smoothing: 0.1
  least_steps: 400
  keep: last
eval:
  criterion: prefer=1
