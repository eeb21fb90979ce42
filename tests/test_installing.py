"""The installed product, away from the checkout. It borrows only its dependencies from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.formats.tensorflow_files import DIRECTORY

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.heavy


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "clone"
    for package in ("formats", "restore", "savedmodel"):
        shutil.copytree(ROOT / package, clone / package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    return clone


def install_and_restore(requirement, directory):
    target = directory / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement, cwd=directory)
    # -S skips the hook through which an editable install would reach the checkout.
    output = run(
        *(sys.executable, "-S", target / "bin" / "savedmodel"),
        *("restore", DIRECTORY / "partitioned", "--dtype", "bfloat16", "--truncate"),
        cwd=directory,
        PYTHONPATH=os.pathsep.join(
            [str(target), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
        ),
    )
    assert "bfloat16" in output and "1 verified" in output
    assert len(list(target.glob("*/py.typed"))) == 3
    return target


def test_from_a_wheel_built_without_a_compiler(clone, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, cwd=tmp_path, CC="false")
    [wheel] = tmp_path.glob("*.whl")
    assert not list(install_and_restore(wheel, tmp_path).rglob("*.so"))


def test_from_a_git_url(clone, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--message", "test")):
        run("git", *arguments, cwd=clone)
    extensions = list(install_and_restore(f"git+{clone.as_uri()}", tmp_path).rglob("*.so"))
    assert len(extensions) == (3 if shutil.which("cc") else 0)
