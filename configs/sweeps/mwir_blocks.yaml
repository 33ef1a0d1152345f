# The MWIR paper's four constants, changed one at a time.
base: mwir_svm
arms:
  paper: {}
  block 7: { model.block_size: 7 }
  block 28: { model.block_size: 28 }
  block 49: { model.block_size: 49 }
  T 40: { model.gradient_threshold: 40 }
  T 120: { model.gradient_threshold: 120 }
  c1 0: { model.c1: 0 }
  c1 0.5: { model.c1: 0.5 }
  c2 1: { model.c2: 1 }
  c2 5: { model.c2: 5 }
folds: 7
