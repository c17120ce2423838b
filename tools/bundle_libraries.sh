#!/usr/bin/env bash
# Usage: bundle_libraries.sh PREFIX ENVIRONMENT NM
# Copies the libraries that PREFIX/lib/liblanner.so.1 takes from ENVIRONMENT into PREFIX/lib/lanner.
# Their files and symbols get private names: the process that loads liblanner may have another
# libcurl or OpenSSL, and neither side must get the other's.
set -euo pipefail
export LC_ALL=C
prefix=$1 environment=$2 nm=$3
library=$prefix/lib/liblanner.so.1 bundle=$prefix/lib/lanner
patchelf=$environment/bin/patchelf

private_name() { echo "${1/.so/-lanner.so}"; }

# The libraries name files of the environment, such as OpenSSL's configuration. Once that is deleted,
# another user might put files there, so the path becomes /usr, padded to the same length.
forget_environment() {
  local padding=${environment//?//} pattern
  pattern=$(sed 's/[][\\.*^$|]/\\&/g' <<<"$environment")
  sed -i "s|$pattern|/usr${padding:4}|g" "$1"
}

names=() renames=()
copy_needs_of() {
  local name copy
  for name in $("$patchelf" --print-needed "$1"); do
    copy=$bundle/$(private_name "$name")
    # A process must have only one unwinder, and every Linux system has libgcc_s.
    [[ -e $environment/lib/$name && $name != libgcc_s.* && ! -e $copy ]] || continue
    install -m 755 "$environment/lib/$name" "$copy"
    names+=("$name")
    renames+=(--replace-needed "$name" "$(private_name "$name")")
    copy_needs_of "$copy"
  done
}
mkdir -p "$bundle"
copy_needs_of "$library"

symbols=$(mktemp)
trap 'rm -f "$symbols"' EXIT
"$nm" --dynamic --defined-only --without-symbol-versions "$bundle"/lib*-lanner.so* |
  awk 'NF == 3 && $2 != "A" { print $3, "lanner." $3 }' | sort -u >"$symbols"

# A search path is an RPATH, so that LD_LIBRARY_PATH cannot override it.
relink() {
  "$patchelf" --rename-dynamic-symbols "$symbols" "$1"
  "$patchelf" "${renames[@]}" "$1"
  "$patchelf" --force-rpath --set-rpath "$2" "$1"
  forget_environment "$1"
}
for name in "${names[@]}"; do
  copy=$bundle/$(private_name "$name")
  "$patchelf" --set-soname "$(private_name "$name")" "$copy"
  relink "$copy" '$ORIGIN'
done
relink "$library" '$ORIGIN/lanner'
"$patchelf" --force-rpath --set-rpath '$ORIGIN/../lib' "$prefix/bin/lanner"
forget_environment "$prefix/bin/lanner"

# The licences of those libraries and of the ones compiled in, while the installer's cache has them.
katex=lib/node_modules/katex/LICENSE
for file in "${names[@]/#/lib/}" $katex include/{fmt/base.h,nlohmann/json.hpp,httplib.h,CLI/CLI.hpp,toml++/toml.h}; do
  record=$(grep -lF "\"$file\"" "$environment"/conda-meta/*.json | head -1) || continue
  package=$(sed -n 's/.*"extracted_package_dir": "\([^"]*\)".*/\1/p' "$record")
  if [[ -d $package/info/licenses ]]; then
    mkdir -p "$bundle/licenses"
    cp -rLT "$package/info/licenses" "$bundle/licenses/$(basename "$record" .json)"
  fi
done
