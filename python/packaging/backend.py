"""Builds the wheel, with `make install` for the library and the command, and the C compiler for the extension.

It needs nothing from a package index, so pip can build it on a cluster without one.
"""

import base64
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def _version() -> str:
    """Returns the version of a source archive, or else that of the last tag and the commits since."""
    if (stated := ROOT / "PKG-INFO").exists():
        return str(re.findall(r"^Version: (.*)", stated.read_text(), re.MULTILINE)[0])
    described = subprocess.run([ROOT / "tools" / "version"], cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()[1]
    tag, rest = re.findall(r"^(?:v(\d+(?:\.\d+)*))?(.*)", described)[0]
    local = ".".join(re.findall(r"[a-zA-Z0-9]+", rest))
    return f"{tag or 0}+{local}" if local else str(tag)


def _metadata(version: str) -> str:
    lines = [
        "Metadata-Version: 2.4",
        f"Name: {PROJECT['name']}",
        f"Version: {version}",
        f"Summary: {PROJECT['description']}",
        f"Requires-Python: {PROJECT['requires-python']}",
        "Description-Content-Type: text/markdown",
    ]
    for extra, requirements in PROJECT["optional-dependencies"].items():
        lines += [f"Provides-Extra: {extra}", *(f'Requires-Dist: {one}; extra == "{extra}"' for one in requirements)]
    return "\n".join([*lines, "", (ROOT / PROJECT["readme"]).read_text()])


def _compile_extension(target: Path) -> None:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        raise SystemExit(f"{headers} has no Python.h. Install Python's headers, as with `apt-get install python3-dev`.")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", f"-I{headers}", f"-I{ROOT / 'cmd' / 'librdram'}"]
    sources = sorted((ROOT / "python" / "extension").glob("*.c"))
    subprocess.run([*compiler, *flags, "-o", target, *sources, "-ldl", "-pthread"], check=True)


def _stage(stage: Path, version: str, tag: str) -> Path:
    """Lays out the wheel's files, and returns its dist-info folder."""
    package = stage / "remotedram"
    shutil.copytree(ROOT / "python" / "remotedram", package, ignore=shutil.ignore_patterns("__pycache__", "_prefix", "*.so"))
    _compile_extension(package / "_core.abi3.so")
    subprocess.run(["make", "-C", ROOT, "install", f"PREFIX={package / '_prefix'}", "DESTDIR="], check=True)
    info = stage / f"{PROJECT['name']}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(_metadata(version))
    (info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: remotedram\nRoot-Is-Purelib: false\nTag: {tag}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}.items():
            file.writelines([f"[{group}]\n", *(f"{name} = {target}\n" for name, target in points.items())])
    return info


def _record(stage: Path, file: Path) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
    return f"{file.relative_to(stage)},sha256={digest},{file.stat().st_size}\n"


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    version, tag = _version(), f"cp311-abi3-linux_{platform.machine()}"
    name = f"{PROJECT['name']}-{version}-{tag}.whl"
    with tempfile.TemporaryDirectory() as folder:
        stage = Path(folder)
        record = _stage(stage, version, tag) / "RECORD"
        files = sorted(file for file in stage.rglob("*") if file.is_file())
        record.write_text("".join(_record(stage, file) for file in files) + f"{record.relative_to(stage)},,\n")
        with zipfile.ZipFile(Path(wheel_directory, name), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as wheel:
            for file in [*files, record]:
                wheel.write(file, file.relative_to(stage))
    return name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    version = _version()
    stem = f"{PROJECT['name']}-{version}"
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    with tarfile.open(Path(sdist_directory, stem + ".tar.gz"), "w:gz") as archive, tempfile.NamedTemporaryFile("w") as info:
        for file in filter(None, tracked.split("\0")):
            archive.add(ROOT / file, f"{stem}/{file}")
        info.write(_metadata(version))
        info.flush()
        archive.add(info.name, f"{stem}/PKG-INFO")
    return stem + ".tar.gz"
