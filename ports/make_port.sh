#!/usr/bin/env bash
# Usage: make_port.sh windows|macos|arm
# Installs a cross compiler and the libraries that it links with, beside the environment $LANNER_ENV.
set -euo pipefail
port=$1 here=$(cd "$(dirname "$0")" && pwd)
folder=$(dirname "$LANNER_ENV")/$port
libraries=$folder/libraries

# Mirrors of conda-forge often lack the smaller libraries of other systems, so those are built from
# the source packages of this machine's Debian or Ubuntu.
case $port in
  windows) platform=win-64 sources=(utf8proc googletest) prefix=$libraries/Library ;;
  macos) platform=osx-arm64 sources=(utf8proc googletest pcre2) prefix=$libraries ;;
  arm) platform=linux-aarch64 sources=(googletest) prefix=$libraries ;;
esac
command -v apt-get >/dev/null || { echo "A cross build needs Debian or Ubuntu." >&2; exit 1; }

"$here/../tools/make_env.sh" "$folder/compiler" "$here/$port/compiler.yml"
"$here/../tools/make_env.sh" "$libraries" "$here/$port/libraries.yml" "$platform"

# Headers and data are the same for every system.
for path in include/{fmt,spdlog,nlohmann,httplib.h,CLI,toml++,vulkan,vk_video} lib/node_modules; do
  ln -s "$LANNER_ENV/$path" "$prefix/$path"
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial sources
for list in /etc/apt/sources.list /etc/apt/sources.list.d/{debian,ubuntu}.sources; do
  [ ! -e "$list" ] || sed -E 's/^(Types: )?deb( |$)/\1deb-src\2/' "$list" >"sources/${list##*/}"
done
apt=(apt-get -qq -oDir::Etc::SourceList=/dev/null -oDir::Etc::SourceParts="$work/sources"
  -oDir::State::Lists="$work/lists" -oDir::Cache="$work" -oAPT::Sandbox::User="$(id -un)")
"${apt[@]}" update

for name in "${sources[@]}"; do
  echo "Building $name for $platform" >&2
  "${apt[@]}" source --tar-only "$name"
  mkdir "$name"
  tar -C "$name" --strip-components 1 -xf "$name"_*.orig.tar.?z
  cmake -G Ninja -S "$name" -B "$name/build" --toolchain "$here/$port/toolchain.cmake" \
    --install-prefix "$prefix" --log-level=ERROR --no-warn-unused-cli -Wno-deprecated \
    -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -DCMAKE_C_FLAGS=-O2 -DCMAKE_CXX_STANDARD=20 \
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_LIBDIR=lib -DBUILD_GMOCK=OFF \
    -DPCRE2_BUILD_PCRE2GREP=OFF -DPCRE2_BUILD_TESTS=OFF >/dev/null
  cmake --build "$name/build" --target install >log || { cat log >&2; exit 1; }
  mkdir -p "$prefix/licenses/$name"
  cp "$name"/LICEN[CS]E* "$prefix/licenses/$name"
done
