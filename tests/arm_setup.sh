#!/usr/bin/env bash
# arm_setup.sh PYTHON: makes build/arm/python, an emulated Arm Python that has this checkout's
# oarlock, with its C extensions. PYTHON is a native one that has oarlock. This is for Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # Compiling is slow under emulation.
python=$1
root=$PWD/build/arm/root
packages=$root/usr/lib/python3/dist-packages

if ! type qemu-aarch64 aarch64-linux-gnu-gcc mmdebstrap &>/dev/null; then
    # The packages that these recommend would register the emulator with the kernel.
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        gcc-aarch64-linux-gnu libc6-dev-arm64-cross mmdebstrap qemu-user
fi

if [ ! -e "$root/usr/bin/python3" ]; then
    source /etc/os-release
    mkdir -p build/arm
    mmdebstrap --quiet --variant=extract --architectures=arm64 \
        --include=python3,libpython3-dev,libstdc++6 "$VERSION_CODENAME" "$root"
    # The emulator looks for every path in this folder first, and must find the machine's own.
    rm -rf "${root:?}"/{dev,tmp}
fi

# With -0, `sys.executable` is this script, so the Pythons that it starts are emulated too.
cat >build/arm/python <<END
#!/bin/sh
exec qemu-aarch64 -L "$root" -0 "$root/usr/bin/emulated" "$root/usr/bin/python3" "\$@"
END
chmod +x build/arm/python
cp build/arm/python "$root/usr/bin/emulated"

version=$(readlink "$root/usr/bin/python3")
version=${version#python}
if [ ! -e "$packages/pytest" ]; then
    "$python" -c 'import importlib.metadata as m; print(*m.requires("oarlock"), sep="\n")' |
        grep -v 'extra ==' >build/arm/requirements.txt
    "$python" -m pip install --quiet --target "$packages" --only-binary :all: \
        --python-version "$version" --platform manylinux_2_28_aarch64 \
        --platform manylinux2014_aarch64 --requirement build/arm/requirements.txt \
        pexpect pyte pytest pytest-timeout pytest-xdist setuptools
fi

# Debian's Arm Python asks for aarch64-linux-gnu-gcc, which here is the cross compiler.
export CPPFLAGS="-I$root/usr/include/python$version -idirafter $root/usr/include"
build/arm/python setup.py --quiet build --build-base build/arm --build-lib "$packages"
