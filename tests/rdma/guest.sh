#!/usr/bin/env bash
# What the virtual machine of run.sh runs, as its root.
set -euo pipefail
[[ -e /boot/checkout ]] || { echo "This changes the machine's network, so only run.sh may start it." >&2; exit 2; }
bin=$1 part=${2:-all}
shift $(($# < 2 ? $# : 2))

mount -t proc none /proc
mount -t sysfs none /sys
mkdir /dev/shm
mount -t tmpfs none /dev/shm
ln -s /proc/self/fd /dev/fd
ulimit -l unlimited
ip link set lo up

# The interface leads nowhere. Software RoCE turns a packet for its own address round by itself.
ip link add fabric0 mtu 4200 type dummy
ip address add 192.0.2.1/24 dev fabric0
ip link set fabric0 up
rdma link add rxe0 type rxe netdev fabric0
# UCX 1.13 drops software RoCE's datagrams with this check.
export UCX_UD_VERBS_ETH_DGID_CHECK=n

transport() {
  "$bin/test_transport" --gtest_color=no --gtest_filter="${1:-*/UcxRdma:Ucx.FindsOutByATrial*}" | tee /tmp/transport ||
    return
  if grep -q 'SKIPPED.*/UcxRdma\b' /tmp/transport || ! grep -q ' OK ' /tmp/transport; then
    echo "The RDMA tests did not run." >&2
    return 1
  fi
}

transfers() { KVFERRY=$bin/kvferry python3 -B tests/rdma/transfers.py -v "$@"; }

case $part in
  transport | transfers) "$part" "$@" ;;
  all)
    status=0
    transport "$@" || status=1
    transfers "$@" || status=1
    exit $status
    ;;
  *) echo "'$part' is neither transport nor transfers." >&2; exit 2 ;;
esac
