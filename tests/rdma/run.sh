#!/usr/bin/env bash
# Runs the RDMA tests over software RoCE, in a virtual machine that has no network device and can write nothing of the
# host's. `./run test-rdma` sets it up.
# Usage: tests/rdma/run.sh BIN_FOLDER [transport [GTEST_FILTER] | transfers [TEST...]]
# KVFERRY_TEST_OTHER_UCX names the lib folder of a UCX to use in place of the system's. It must lie in this checkout.
set -euo pipefail
bin=$(realpath "${1:?name the folder that has kvferry and test_transport}")
shift
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin

fail() { echo "test-rdma: $*" >&2; exit 1; }

[[ $(uname -m) == x86_64 ]] || fail "the guest is an x86-64 machine, and runs this host's programs"
[[ $bin == "$PWD"/* ]] || fail "the guest sees only this checkout, and $bin is outside it"
work=$PWD/build/rdma
limit=${KVFERRY_TEST_RDMA_SECONDS:-1800}

# The kernel is unpacked and not installed, which would change how this host boots.
unpack_kernel() {
  local meta=linux-image-amd64 release packages
  # shellcheck source=/dev/null
  [[ $(. /etc/os-release && echo "$ID") == ubuntu ]] && meta=linux-image-generic
  release=$(apt-cache depends $meta | sed -n 's/^ *Depends: linux-image-//p' | head -n 1)
  [[ -n $release ]] || fail "apt knows no $meta: run apt-get update"
  packages=("linux-image-$release")
  [[ $meta == linux-image-generic ]] && packages+=("linux-modules-$release" "linux-modules-extra-$release")
  rm -rf "$work/download"
  mkdir -p "$work/download"
  (cd "$work/download" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${packages[@]}")
  for package in "$work"/download/*.deb; do dpkg -x "$package" "$work/download/kernel"; done
  [[ -d $work/download/kernel/lib ]] || ln -s usr/lib "$work/download/kernel/lib"
  depmod -b "$work/download/kernel" "$release"
  mv "$work/download/kernel" "$work/kernel"
  rm -rf "$work/download"
}

# The guest's root has what it takes to mount the host's /usr and this checkout, and to start guest.sh.
make_root() {
  local root=$1 module
  shift
  mkdir -p "$root"/{boot,dev,etc,proc,sys,usr,tmp}
  for folder in bin sbin lib lib64; do ln -s "usr/$folder" "$root/$folder"; done
  cp "$(command -v busybox)" "$root/boot/"
  cp -r /etc/ld.so.cache /etc/libibverbs.d "$root/etc/"
  modprobe -d "$work/kernel" -S "$release" -C /dev/null --show-depends -a \
    virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe | awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
    while read -r module; do
      case $module in
        *.zst) zstd -dc "$module" ;;
        *.xz) xz -dc "$module" ;;
        *) cat "$module" ;;
      esac >"$root/boot/${module##*/}"
      echo "/boot/${module##*/}"
    done >"$root/boot/modules"
  {
    printf 'cd %q\n' "$PWD"
    [[ -z ${KVFERRY_TEST_OTHER_UCX:-} ]] || printf 'export LD_LIBRARY_PATH=%q\n' "$(realpath "$KVFERRY_TEST_OTHER_UCX")"
    printf '%q ' tests/rdma/guest.sh "$bin" "$@"
  } >"$root/boot/command"
  mkdir -p "$root$PWD"
  echo "$PWD" >"$root/boot/checkout"
  cat >"$root/init" <<'INIT'
#!/boot/busybox sh
export PATH=/usr/sbin:/usr/bin
for module in $(/boot/busybox cat /boot/modules); do /boot/busybox insmod "$module"; done
share="/boot/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000"
/boot/busybox mount -t devtmpfs none /dev && $share usr /usr && $share checkout "$(/boot/busybox cat /boot/checkout)" &&
  bash /boot/command
echo "$?" >/dev/ttyS1
/boot/busybox poweroff -f
INIT
  chmod +x "$root/init"
}

[[ -d $work/kernel ]] || unpack_kernel
kernel=$(echo "$work"/kernel/boot/vmlinuz-*)
release=${kernel##*/vmlinuz-}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
make_root "$scratch/root" "$@"
(cd "$scratch/root" && find . | cpio --quiet -o -H newc -R 0:0) >"$scratch/initrd"

# Emulated unless KVM is asked for: inside another virtual machine, /dev/kvm can open and then never run the guest.
accelerator=${KVFERRY_TEST_RDMA_ACCEL:-tcg}
share=local,security_model=none,readonly=on,multidevs=remap
timeout --foreground -k 5 "$limit" qemu-system-x86_64 -accel "$accelerator" -cpu max -smp 1 -m 4G \
  -nodefaults -display none -nic none -no-reboot -serial stdio -serial "file:$scratch/status" \
  -virtfs "$share,mount_tag=usr,path=/usr" -virtfs "$share,mount_tag=checkout,path=${PWD//,/,,}" \
  -kernel "$kernel" -initrd "$scratch/initrd" \
  -append "console=ttyS0 quiet panic=-1 oops=panic no_timer_check mitigations=off init_on_alloc=0" </dev/null ||
  fail "QEMU failed, or the guest took over $limit s"

status=$(tr -dc 0-9 <"$scratch/status")
[[ -n $status ]] || fail "the guest stopped before its tests had ended"
((status == 0)) || fail "failed"
echo "test-rdma: passed, on Linux $release"
