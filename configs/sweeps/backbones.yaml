# The NIR recipe on other networks, among them a vision transformer.
base: nir_paper
arms:
  mobilenetv3_large: {}
  mobilenetv3_small: { model.backbone: mobilenetv3_small_100 }
  efficientnet_b0: { model.backbone: efficientnet_b0 }
  resnet18: { model.backbone: resnet18 }
  vit_tiny: { model.backbone: vit_tiny_patch16_224, optim.lr: 0.0001 }
folds: 7
