"""Readies a checkout for gpu_check.py on a machine that has CuPy, and perhaps no network.

    gpu_setup.py download FOLDER PYTHON_VERSION    where there is a network, with oarlock installed
    gpu_setup.py install FOLDER                    on the GPU's machine, with its own Python

Nothing is installed into that Python. What it lacks goes to build/wheels.
"""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "build" / "wheels"
PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
# pip takes only the exact tags that it is given. These suit any Linux since about 2018.
LINUXES = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))


def download(folder, python_version):
    # These are for the C kernels, the digits example and the checks of messages.
    requirements = ["setuptools", "scikit-learn", "pytest"]
    requirements += [each for each in importlib.metadata.requires("oarlock") if "extra" not in each]
    platforms = [f"--platform={linux}_{platform.machine()}" for linux in LINUXES]
    options = "--only-binary=:all:", f"--python-version={python_version}", *platforms
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*PIP, "download", *options, "--dest", scratch, *requirements], check=True)
        folder.mkdir(exist_ok=True)
        for wheel in Path(scratch).iterdir():
            name = wheel.name.partition("-")[0]
            for other_version in folder.glob(f"{name}-*.whl"):
                other_version.unlink()
            if name != "numpy":  # It is large, and whoever has CuPy has NumPy.
                shutil.move(wheel, folder)
    (folder / "requirements.txt").write_text("\n".join([*requirements, ""]))
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels for Python {python_version}, {sum(sizes) >> 20} MiB")


def missing_wheels(folder):
    """Return those that this Python needs. Its own packages are kept wherever they will do."""
    requirements = folder / "requirements.txt"
    if not requirements.exists():  # Somebody has chosen the wheels by hand.
        return sorted(folder.glob("*.whl"))
    sources = "--no-index", "--find-links", folder, "--requirement", requirements
    # A dry run changes nothing, so a system's Python need not be protected from it.
    environ = os.environ | {"PIP_BREAK_SYSTEM_PACKAGES": "1"}
    command = [*PIP, "install", "--dry-run", "--report", "-", *sources]
    done = subprocess.run(command, env=environ, stdout=subprocess.PIPE)
    if done.returncode:
        version = "{}.{}".format(*sys.version_info)
        sys.exit(f"gpu-check: {folder} does not suit; run: make gpu-wheels WHEELS_PYTHON={version}")
    return [each["download_info"]["url"] for each in json.loads(done.stdout)["install"]]


def build_extensions():
    """setuptools before version 77 rejects pyproject.toml, so it is kept from seeing that file."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "oarlock").symlink_to(ROOT / "oarlock")
        command = sys.executable, ROOT / "setup.py", "--quiet", "build_ext", "--inplace"
        paths = [str(TARGET), *filter(None, [os.environ.get("PYTHONPATH")])]
        environ = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if subprocess.run(command, cwd=scratch, env=environ).returncode:
            print("gpu-check: the C kernels were not built, so the timings will be worse")


def install(folder):
    shutil.rmtree(TARGET, ignore_errors=True)
    if wheels := missing_wheels(folder):
        options = "--no-index", "--no-deps", "--no-compile", "--target", TARGET
        subprocess.run([*PIP, "install", *options, *wheels], check=True)
    build_extensions()


match sys.argv[1:]:
    case "download", folder, python_version:
        download(Path(folder), python_version)
    case "install", folder:
        install(Path(folder))
    case _:
        sys.exit(__doc__)
