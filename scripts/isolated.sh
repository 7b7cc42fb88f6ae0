#!/bin/sh
# Runs a command with a network of its own, which has only loopback. Whatever it starts ends with it.
set -eu
[ "$(id -u)" = 0 ] && as_root= || as_root=--map-root-user
# The shell stays as process 1, to reap orphans.
ISOLATED_NETWORK=1 exec unshare $as_root --net --pid --kill-child --mount-proc \
    sh -c 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit $?' isolated "$@"
