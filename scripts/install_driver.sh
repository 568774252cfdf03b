#!/usr/bin/env bash
# Unpacks Intel's GPU driver into DIR/root, with its compiler as DIR/bin/ocloc and its assembler as
# DIR/bin/iga64. They are Debian sid's, with sid's own libc. Nothing outside DIR is written.
# Needs an x86-64 Debian host, or Debian's keyring and DEBIAN_MIRROR set to a mirror's URI.
set -euo pipefail

[[ $# == 1 ]] || { echo "usage: $0 DIR" >&2; exit 2; }
mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/\?$' || true)}
[[ -n $mirror ]] || { echo "no Debian mirror known: set DEBIAN_MIRROR" >&2; exit 1; }
keyring=${DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}

mkdir -p "$1"
dir=$(realpath "$1")
apt=$(mktemp -d "$dir/apt.XXXXXX")
trap 'rm -rf "$apt"' EXIT
mkdir -p "$apt"/{lists/partial,cache/archives/partial,empty} "$dir"/{bin,root}
echo "deb [arch=amd64 signed-by=$keyring] $mirror sid main" >"$apt/sources.list"

# With an empty status file apt takes nothing for installed and fetches every dependency.
options=(-qq
  -oDir::Etc::SourceList="$apt/sources.list" -oDir::Etc::SourceParts="$apt/empty"
  -oDir::State::Lists="$apt/lists" -oDir::State::status=/dev/null -oDir::Cache="$apt/cache"
  -oAPT::Sandbox::User="$(id -un)" -oAcquire::Languages=none -oDebug::NoLocking=1)
# Read the host's apt settings (proxies), but drop its hooks, which act on the system.
printf '#clear %s;\n' APT::Update::{Pre-Invoke,Post-Invoke,Post-Invoke-Success} >"$apt/no-hooks.conf"
options+=(-c "$apt/no-hooks.conf")

apt-get "${options[@]}" update --error-on=any
apt-get "${options[@]}" install --download-only --no-install-recommends \
  libze-intel-gpu1 libze-dev libigc2 libigdfcl2 libigc2-tools intel-ocloc linux-libc-dev
for deb in "$apt"/cache/archives/*.deb; do
  dpkg -x "$deb" "$dir/root"
  dpkg-deb --show "$deb"
done >"$dir/versions.txt"

for tool in ocloc iga64; do
  binary=$(find "$dir/root/usr/bin" -name "$tool*" -type f -printf '%f\n' -quit)
  cat >"$dir/bin/$tool" <<WRAPPER
#!/bin/sh
dir=\$(dirname "\$(readlink -f "\$0")")/..
lib=\$dir/root/usr/lib/x86_64-linux-gnu
exec "\$lib/ld-linux-x86-64.so.2" --library-path "\$lib" "\$dir/root/usr/bin/$binary" "\$@"
WRAPPER
  chmod +x "$dir/bin/$tool"
done
echo "driver $("$dir/bin/ocloc" --version) in $dir" >&2
