"""How the Makefile builds the environment."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import requires
from threading import Thread

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.project import REPOSITORY

EXTRAS_HEADING = "# Only the extras need these."


def needed_by(requirements, extras=("",), packages=None):
    """Return the installed packages that these requirements lead to, with their extras."""
    packages = set() if packages is None else packages
    for requirement in map(Requirement, requirements):
        marker, name = requirement.marker, canonicalize_name(requirement.name)
        if marker and not any(marker.evaluate({"extra": extra}) for extra in extras):
            continue
        for extra in {"", *requirement.extras}:
            if (name, extra) not in packages:
                packages.add((name, extra))
                needed_by(requires(name) or [], [extra], packages)
    return packages


def pinned_in(text):
    return {canonicalize_name(name) for name in re.findall(r"^(\S+)==", text, re.M)}


def test_a_plain_installation_finds_its_pins_above_those_of_the_extras():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needed = {name for name, _ in needed_by(project["dependencies"])}
    _, of_extras = (REPOSITORY / "envs/constraints.txt").read_text().split(EXTRAS_HEADING)
    assert pinned_in(of_extras)
    assert not needed & pinned_in(of_extras)


def publish_wheel(index, name, version, needs=()):
    folder, stem = index / name, f"{name.replace('-', '_')}-{version}"
    folder.mkdir(parents=True)
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {need}" for need in needs]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.fixture
def indexes(tmp_path):
    """The address of two indexes. As in PyTorch's, the CPU builds have a local version."""
    root = tmp_path / "indexes"
    publish_wheel(root / "usual", "torch", "2.0", ["nvidia-cublas", "sympy"])
    publish_wheel(root / "usual", "torchvision", "0.2", ["torch==2.0"])
    for name in ("nvidia-cublas", "sympy", "torchmetrics", "pytest"):
        publish_wheel(root / "usual", name, "1.0")
    publish_wheel(root / "cpu", "torch", "2.0+cpu", ["sympy"])
    publish_wheel(root / "cpu", "torchvision", "0.2+cpu", ["torch==2.0"])
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_the_cpu_build_is_taken_from_its_index_and_brings_no_cuda_library(indexes, tmp_path):
    shutil.copy(REPOSITORY / "Makefile", tmp_path)
    (tmp_path / "envs").mkdir()
    pins = ["nvidia-cublas==1.0", "sympy==1.0", "torch==2.0", "torchmetrics==1.0"]
    pins += ["torchvision==0.2", EXTRAS_HEADING, "pytest==1.0"]
    (tmp_path / "envs/constraints.txt").write_text("\n".join(pins) + "\n")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "MAKE"))}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{indexes}/usual"}
    environment |= {"PIP_NO_CACHE_DIR": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    run = partial(subprocess.run, cwd=tmp_path, env=environment, capture_output=True, text=True)
    make = ["make", ".venv/.pinned", f"PYTHON={sys.executable}"]

    assert run([*make, f"TORCH_INDEX={indexes}/mistyped"]).returncode != 0
    result = run([*make, f"TORCH_INDEX={indexes}/cpu"])
    assert result.returncode == 0, result.stderr
    # As the project's own installation does next.
    pip = [tmp_path / ".venv/bin/python", "-m", "pip"]
    run([*pip, "install", "-c", "envs/constraints.txt", "torch", "torchvision"], check=True)
    assert run([*pip, "freeze"]).stdout.split() == [
        "sympy==1.0",
        "torch==2.0+cpu",
        "torchmetrics==1.0",
        "torchvision==0.2+cpu",
    ]
