"""Finds the files that a release saved."""

import tarfile
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"


def unpacked(release, tmp_path_factory, name="saved"):
    folder = tmp_path_factory.mktemp(release)
    with tarfile.open(DATA / release / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder
