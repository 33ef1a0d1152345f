# Each data set left out in turn, with and without training noise. For cameras, set split.domain to their column.
base: nir
set:
  split.domain: dataset
grid:
  augment.policy: [none, mixed]
rates: [hter, auc]
