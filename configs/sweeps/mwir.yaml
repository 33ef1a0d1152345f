# The MWIR paper's experiment, polarization against conventional images, and the same with the learned head.
base: mwir
arms:
  dolp_svm: { model.backbone: block_svm, augment.policy: none }
  s0_svm: { model.backbone: block_svm, augment.policy: none, data.representation: s0 }
  dolp_head: {}
  s0_head: { data.representation: s0 }
folds: 7
rates: [accuracy, recall, precision, apcer, bpcer, acer]
paper: # its folds were drawn over images, not people
  - [SVM on, accuracy, recall, precision, APCER, BPCER, ACER]
  - [polarization, 95.08, 95.67, 96.83, 5.56, 4.34, 4.95]
  - [conventional, 93.73, 93.67, 95.33, 4.76, 6.28, 5.52]
