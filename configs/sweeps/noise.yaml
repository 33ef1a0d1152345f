# The NIR paper's first experiment: five training policies, each tested clean and noisy.
base: nir_paper
grid:
  augment.policy: [none, geometric, bsc, noise, mixed]
folds: 7
seeds: [0, 1, 2]
paper: # its "ACER" pools the attacks, so it is our HTER
  - [policy, clean HTER, noisy HTER]
  - [none, 0.9, 13.7]
  - [geometric, 0.8, 12.5]
  - [bsc, 0.6, 11.1]
  - [noise, 0.7, 1.7]
  - [mixed, 0.7, 1.0]
