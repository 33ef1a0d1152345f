# A network, a loss and a noise from pixelwise.py, which lies beside this file, with flips and early stopping.
extends: nir
data:
  image_size: 96
model:
  network: { class_path: pixelwise.PixelwiseNet, init_args: { width: 16 } }
  loss: { class_path: pixelwise.PixelwiseLoss }
augment:
  transforms: [{ class_path: kornia.augmentation.RandomHorizontalFlip }]
  noises:
    - dark_noise
    - pipe_shadow
    - { class_path: pad.augment.RandomBlur, init_args: { sigma: [1, 3] } }
    - { class_path: pixelwise.Banding }
optim:
  lr: 0.003
trainer:
  max_epochs: 20
  callbacks:
    - { class_path: lightning.pytorch.callbacks.EarlyStopping, init_args: { monitor: val/loss, patience: 4 } }
