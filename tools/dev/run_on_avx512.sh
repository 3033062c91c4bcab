#!/usr/bin/env bash
# Runs a program on an emulated processor with AVX-512, which qemu lacks: Bochs boots Debian's kernel into it.
# Needs debootstrap, isolinux, syslinux-common, xorriso and cpio.
set -euo pipefail
(($# > 0)) || { echo "usage: $0 PROGRAM [ARGUMENT...]" >&2 && exit 2; }
checkout=$(cd "$(dirname "$0")/../.." && pwd)
program=$(realpath "$1")
shift

system=$checkout/build-portability/guest
if [[ ! -d $system/boot ]]; then
  mkdir -p "$system"
  kernel=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ {print $2}')
  (cd "$system" && apt-get -qq download "$kernel" busybox-static)
  for package in "$system"/*.deb; do dpkg-deb --extract "$package" "$system"; done
fi

# Debian 13's Bochs with its libraries, since that of Debian 12 rounds FP16's ties away from zero.
bochs=$checkout/build-portability/bochs
if [[ ! -d $bochs/usr/share/bochs ]]; then
  debootstrap --download-only --variant=minbase --include=bochs,bochs-term,bochsbios,vgabios trixie "$bochs" >/dev/null
  for package in "$bochs"/var/cache/apt/archives/*.deb; do dpkg-deb --extract "$package" "$bochs"; done
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p root/{dev,proc,tmp} disc
mapfile -t libraries < <(ldd "$program" | grep -o '/[^ ]*')
cp --recursive --dereference --parents "$program" "${libraries[@]}" "$checkout/tests/data" root
cp "$(find "$system" -type f -path '*/bin/busybox')" root
cat >root/init <<END
#!/busybox sh
/busybox mount -t proc proc /proc
/busybox mount -t devtmpfs dev /dev
{ /busybox grep -q avx512bw /proc/cpuinfo && ${program@Q} ${@@Q}; echo "exit status \$?"; } >/dev/ttyS1 2>&1
/busybox sleep 1
/busybox poweroff -f
END
chmod +x root/init
(cd root && find . | cpio --quiet --create --format=newc) >disc/initrd

cp "$system"/boot/vmlinuz-* disc/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
echo 'default linux initrd=initrd console=ttyS0 quiet mitigations=off' >disc/isolinux.cfg
xorriso -as mkisofs -quiet -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table -o disc.iso disc 2>/dev/null

cat >machine <<END
romimage: file=$bochs/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=$bochs/usr/share/vgabios/vgabios.bin
cpu: model=corei7_skylake_x, ips=200000000
memory: guest=1024, host=1024
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=output
display_library: term
speaker: enabled=0
sound: driver=dummy
END
# It ends with a failure even when the guest powers off.
lib=$bochs/usr/lib/x86_64-linux-gnu
TERM=vt100 LTDL_LIBRARY_PATH=$lib/bochs/plugins "$lib/ld-linux-x86-64.so.2" --library-path "$lib" \
  "$bochs/usr/bin/bochs-bin" -q -f machine </dev/null >log 2>&1 || true

touch console output
tr -d '\r' <output | grep -v '^exit status' || true
status=$(grep -oP '^exit status \K\d+' output) || { tail -n 20 console log >&2 && exit 1; }
exit "$status"
