# The NIR paper's second experiment: can noise stand in for people who show both classes?
base: nir_paper
grid:
  split.contrast: [1.0, 0.3, 0.0]
  augment.policy: [none, noise, mixed]
folds: 7
seeds: [0, 1, 2]
paper: # its "ACER" pools the attacks, so it is our HTER
  - ["contrast (HTER, clean / noisy)", none, noise, mixed]
  - [1.0, 0.9 / 13.7, 0.7 / 1.7, 0.7 / 1.0]
  - [0.3, 2.6 / 13.7, 5.6 / 5.1, 0.8 / 1.2]
  - [0.0, 13.2 / 22.2, 13.6 / 6.4, 3.6 / 4.5]
