#!/usr/bin/env bash
# Print the path of an interpreter of the version in .python-version. If there is none, uv downloads one.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(<.python-version)

# Candidates are executed, since a pyenv shim can exist without its interpreter.
for candidate in ${PYTHON:+"$PYTHON"} "python$version" python3; do
  "$candidate" -c "import sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys.executable)" 2>/dev/null && exit
done
if command -v uv >/dev/null && uv python install --no-bin "$version" >&2; then
  exec uv python find --system "$version"
fi
echo "pad needs Python $version: install it, or run 'pipx install uv' so that make downloads it." >&2
exit 1
