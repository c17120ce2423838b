#!/usr/bin/env bash
# Usage: make_env.sh PREFIX ENVIRONMENT.yml
# Creates a conda-forge environment, with micromamba's official release if no installer is here.
set -euo pipefail
prefix=$1 spec=$2
micromamba_release=https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0

echo "Installing $spec into $prefix" >&2
rm -rf "$prefix"
if command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$prefix" --file "$spec"
elif installer=$(command -v mamba || command -v conda); then
  CONDA_ALWAYS_YES=true "$installer" env create --quiet --prefix "$prefix" --file "$spec"
else
  root=$(dirname "$prefix")/micromamba
  if [ ! -x "$root/micromamba" ]; then
    mkdir -p "$root"
    curl --fail --location --silent --show-error --output "$root/download" \
      "$micromamba_release/micromamba-linux-64" ||
      { echo "Could not download micromamba. Install micromamba, mamba or conda." >&2; exit 1; }
    chmod +x "$root/download" && mv "$root/download" "$root/micromamba"
  fi
  "$root/micromamba" create --quiet --yes --root-prefix "$root" --prefix "$prefix" --file "$spec"
fi
