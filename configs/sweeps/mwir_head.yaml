# Where the learned head's gain over the SVM comes from. The four arms after the first each change one thing in it.
base: mwir
arms:
  fixed gate: { model.freeze: 1, augment.policy: none } # the small network, with T, c1 and c2 held at the paper's
  svm: { model.backbone: block_svm, augment.policy: none }
  fixed hard gate: { model.freeze: 1, augment.policy: none, model.temperature: 0.001 } # on the SVM's own features
  learned gate: { augment.policy: none }
  fixed gate with noise: { model.freeze: 1 }
  learned gate with noise: {} # the mwir recipe
folds: 7
seeds: [0, 1, 2]
