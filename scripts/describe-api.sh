#!/usr/bin/env bash
# Writes the public protos' descriptors, from which the Python client is built.
# Usage: scripts/describe-api.sh [FILE]    (default: python/api.binpb)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
output=$(realpath "${1:-$root/python/api.binpb}")

cd "$root/proto"
protoc --include_imports --descriptor_set_out="$output" lockstep/v1/*.proto
