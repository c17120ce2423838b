#!/usr/bin/env bash
# Usage: make_env.sh PREFIX ENVIRONMENT.yml [PLATFORM]
# Creates a conda-forge environment, with micromamba's official release if no installer is here.
# A line that ends in "# only A B" is for the platforms whose names begin with A or B.
set -euo pipefail
prefix=$1
micromamba_release=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0

case $(uname -sm) in
  "Linux x86_64") own=linux-64 ;;
  "Linux aarch64") own=linux-aarch64 ;;
  "Darwin arm64") own=osx-arm64 ;;
  M*_NT*" x86_64") own=win-64 ;;
  *) echo "lanner builds on Linux, on Macs with Apple silicon and on Windows, not on $(uname -sm)." >&2; exit 1 ;;
esac
platform=${3:-$own}
if [ "$platform" != "$own" ]; then
  export CONDA_SUBDIR=$platform CONDA_OVERRIDE_OSX=14.0 CONDA_OVERRIDE_WIN=10 CONDA_OVERRIDE_GLIBC=2.28
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
spec=$work/environment.yml
awk -F '# only ' -v platform="$platform" '{
  wanted = NF < 2
  for (i = split($2, names, " "); i > 0; --i) wanted += index(platform, names[i]) == 1
  if (wanted) print
}' "$2" >"$spec"

echo "Installing $2 into $prefix" >&2
rm -rf "$prefix"
export PIP_ROOT_USER_ACTION=ignore
create=(create --quiet --yes --platform "$platform" --prefix "$prefix" --file "$spec")
if command -v micromamba >/dev/null; then
  micromamba "${create[@]}"
elif installer=$(command -v mamba || command -v conda); then
  CONDA_ALWAYS_YES=true "$installer" env create --quiet --prefix "$prefix" --file "$spec"
else
  root=$(cd "$(dirname "$0")/.." && pwd)/.env/micromamba
  if [ ! -x "$root/micromamba" ]; then
    mkdir -p "$root"
    curl --fail --location --silent --show-error --output "$root/download" \
      "$micromamba_release/micromamba-$own" ||
      { echo "Could not download micromamba. Install micromamba, mamba or conda." >&2; exit 1; }
    chmod +x "$root/download" && mv "$root/download" "$root/micromamba"
  fi
  "$root/micromamba" "${create[@]}" --root-prefix "$root"
fi
