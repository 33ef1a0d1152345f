#!/usr/bin/env bash
# Install pad into a clean environment outside the checkout, from a wheel and then from a git URL,
# and run the main job with each.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache

main_job() {
  env/bin/pad simulate nir data --participants 6 --frames 2
  env/bin/pad train nir data.manifest=data/manifest.csv run.dir="$1" data.image_size=32 model.pretrained=false \
    trainer.max_epochs=1 >/dev/null
  test -s "$1/report.html"
  env/bin/pad predict "$1" data/manifest.csv --json >/dev/null
  env/bin/pad sweep noise data.manifest=data/manifest.csv sweep.folds=3 --dry-run >/dev/null
}

python=$("$checkout/scripts/find_python.sh")
"$python" -m venv env
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
env/bin/pip install --quiet --no-compile dist/*.whl
main_job from-wheel
env/bin/pad export from-wheel -o model.onnx "data.allow=[inverted_ranking]"  # it has hardly been trained

env/bin/pip uninstall --quiet --yes pad-lightning
env/bin/pip install --quiet "git+file://$checkout"
main_job from-git
echo "The wheel and the git URL both install and train."
