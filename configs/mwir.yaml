# Gradient-block-max features of MWIR polarization, with T, c1, c2 and the classifier learned together.
modality: mwir
data:
  detector: none
  representation: dolp
  image_size: 196
  margin: 0.0
  batch_size: 16
augment:
  policy: mixed
model:
  backbone: block_head
optim:
  lr: 0.003
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 3
