# Do the central differences help? With theta 0, the convolutions are ordinary ones.
base: pixelwise.yaml
grid:
  model.network.init_args.theta: [0.0, 0.7]
folds: 3
