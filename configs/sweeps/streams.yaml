# Infrared, depth and colour, each alone and all together, on aligned crops or given boxes.
base: nir
set:
  data.detector: none
arms:
  ir: { data.streams: [ir] }
  depth: { data.streams: [depth] }
  rgb: { data.streams: [rgb] }
  fusion: { data.streams: [ir, depth, rgb] }
folds: 5
