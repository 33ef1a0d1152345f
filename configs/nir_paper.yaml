# The NIR paper's method: MobileNetV3 on near-infrared faces, half of them under one of the twelve noises.
modality: nir
data:
  detector: retinaface
  image_size: 224
  batch_size: 32
augment:
  policy: mixed
model:
  backbone: mobilenetv3_large_100
  pretrained: true
