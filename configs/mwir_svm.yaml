# The MWIR paper's method: fixed gradient-block-max features and an SVM.
extends: mwir
augment:
  policy: none
model:
  backbone: block_svm
