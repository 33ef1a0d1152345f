# Leave one noise out of training. Every arm is still tested under all twelve.
base: nir_paper
arms:
  all twelve: {}
  without blur: { augment.without: [blur] }
  without dark_noise: { augment.without: [dark_noise] }
  without shot_noise: { augment.without: [shot_noise] }
  without salt_and_pepper: { augment.without: [salt_and_pepper] }
  without under_exposure: { augment.without: [under_exposure] }
  without over_exposure: { augment.without: [over_exposure] }
  without point_source: { augment.without: [point_source] }
  without point_shadow: { augment.without: [point_shadow] }
  without streak_source: { augment.without: [streak_source] }
  without streak_shadow: { augment.without: [streak_shadow] }
  without pipe_source: { augment.without: [pipe_source] }
  without pipe_shadow: { augment.without: [pipe_shadow] }
folds: 7
