"""The top-level folders install as one package, and that install works far from the checkout."""

import csv
import importlib
import json
import os
import site
import stat
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from ecosystem.installs import CHECKOUT, TINY, clean_copy, run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # comes with pytest

pytestmark = pytest.mark.skipif((CHECKOUT / "PKG-INFO").exists(), reason="an sdist has no symlinks to check")

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PACKAGE = CHECKOUT / "src" / "halfstep"
NOT_INSTALLED = {"benchmarks", "build", "dist", "docs", "examples", "multirun", "outputs", "src", "tests"}


def source_files(package=PACKAGE):
    """As they are named in a wheel."""
    return {
        (Path(folder) / name).relative_to(package.parent)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder and not name.startswith(".")
    }


def test_comm_does_not_shadow_the_package_that_jupyter_needs(tmp_path):
    assert not (CHECKOUT / "comm" / "__init__.py").exists()
    (tmp_path / "comm.py").write_text("print('from Jupyter')")
    assert run(sys.executable, "-c", "import comm", cwd=CHECKOUT, PYTHONPATH=tmp_path) == "from Jupyter\n"


def test_every_folder_of_source_has_its_symlink_and_its_package_dir():
    folders = {
        folder.name
        for folder in CHECKOUT.iterdir()
        if folder.name not in NOT_INSTALLED and not folder.name.startswith(".")
        if any(file.suffix in (".py", ".h") for file in folder.glob("*"))
    }
    links = {link.name: os.readlink(link) for link in PACKAGE.iterdir() if link.is_symlink()}
    assert links == {name: f"../../{name}" for name in folders}
    places = {"halfstep": "src/halfstep", **{f"halfstep.{name}": name for name in folders}}
    assert PROJECT["tool"]["setuptools"]["package-dir"] == places


def test_every_package_is_listed():
    packages = {".".join(file.parent.parts) for file in source_files() if file.suffix == ".py"}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == packages | {"halfstep.csrc"}


def test_every_command_exists():
    for target in PROJECT["project"]["scripts"].values():
        module, function = target.split(":")
        assert callable(getattr(importlib.import_module(module), function))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def set_writable(folder, writable):
    for path in folder, *folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(path.stat().st_mode | stat.S_IWUSR if writable else path.stat().st_mode & ~0o222)


def checkout_without_symlinks(destination):
    """As git makes it on Windows: each link is a text file that holds its target."""
    for link in (clean_copy(CHECKOUT, destination) / "src" / "halfstep").iterdir():
        if link.is_symlink():
            target = os.readlink(link)
            link.unlink()
            link.write_text(target)
    return destination


def environment_with(requirement, folder):
    venv.create(folder, symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin" / "python",
        "install",
        "--no-deps",
        *requirement,
        cwd=folder,
    )
    # Dependencies are borrowed. Python reads no .pth file in a borrowed folder, so an editable install stays unseen.
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def built_wheel(source, *options):
    run(sys.executable, "-m", "build", *options, cwd=source)
    (wheel,) = (source / "dist").glob("halfstep-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        return wheel, {Path(name): archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def expected_contents():
    return {file: (PACKAGE.parent / file).read_bytes() for file in source_files()}


@pytest.fixture
def installed(tmp_path):
    """A read-only venv with the wheel, which `build` makes from the sdist."""
    wheel, contents = built_wheel(clean_copy(CHECKOUT, tmp_path / "source"))
    assert contents == expected_contents()
    environment = environment_with([wheel], tmp_path / "environment")
    set_writable(environment, False)
    yield environment
    set_writable(environment, True)


@pytest.mark.integration
def test_a_checkout_without_symlinks_builds_the_same_wheel(tmp_path):
    assert built_wheel(checkout_without_symlinks(tmp_path / "source"), "--wheel")[1] == expected_contents()


@pytest.mark.integration
@pytest.mark.parametrize("checkout", [checkout_without_symlinks, lambda folder: clean_copy(CHECKOUT, folder)])
def test_an_editable_install_finds_its_configs_and_kernels(checkout, tmp_path):
    environment = environment_with(["-e", checkout(tmp_path / "source")], tmp_path / "environment")
    settings = ["common.device=cpu", "optimizer.backend=fused", "hydra.run.dir=run", *TINY]
    run(environment / "bin" / "halfstep-train", *settings, cwd=tmp_path)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["backend"] == "cpu"


@pytest.mark.integration
def test_the_wheel_trains_sweeps_and_reports_from_a_read_only_install(installed, tmp_path):
    work, commands, before = tmp_path / "work", installed / "bin", snapshot(installed)
    work.mkdir()
    options = {"cwd": work, "HALFSTEP_CACHE": tmp_path / "kernels"}
    origin = run(commands / "python", "-c", "import halfstep.comm.flat as module; print(module.__file__)", **options)
    assert Path(origin.splitlines()[-1]).resolve().is_relative_to(installed.resolve())

    train = [commands / "halfstep-train", "common.device=cpu", *TINY]
    run(*train, "hydra.run.dir=single", **options)
    summary = json.loads((work / "single" / "summary.json").read_text())
    assert (summary["backend"], summary["updates"]) == ("cpu", 20)
    assert summary["valid_loss"] < 5  # guessing gives 5.55

    run(*train, "precision=fp32,bf16,fp16", "optimizer.moments=fp32,int8", "hydra.sweep.dir=sweep", "-m", **options)
    assert "#4 precision=bf16 optimizer.moments=int8, with" in run(commands / "halfstep-report", "sweep", **options)
    with (work / "sweep" / "report.csv").open() as stream:
        assert [(row["status"], row["backend"]) for row in csv.DictReader(stream)] == [("finished", "cpu")] * 6
    assert len(list((work / "sweep").glob("report_*.png"))) == 3
    assert snapshot(installed) == before  # permissions do not stop root
