# The NIR recipe's network, on the camera that thermal.py describes.
extends: nir
modality: { class_path: thermal.LongWave }
data:
  detector: none
  image_size: 128
