"""Replaces a model's files in a folder all at once, so that a kill at any moment leaves the old model or the new one.

A rename replaces only one file, and the folder itself may be in use, or hold other things. So the new files are written
to a hidden folder. Each name then becomes a symbolic link to its old contents, through the link `current`. One rename
points `current` at the new contents, and then each link gives way to its file.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING = re.compile(r"\.partial-\w{8}")
_CURRENT = "current"
_WEIGHTS = re.compile(r"\.(safetensors|bin)\b")
_LAYOUT = re.compile(r"-\d{5}-of-\d{5}|\.(safetensors|bin|index|json)\b")
_MODEL_CARD = "README.md"


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write to. Leaving without an error moves its files to `folder`.

    Weight files of an earlier save that was sharded in another way are removed. Other files stay.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    clean_up(folder)
    staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder)).absolute()
    try:
        shutil.copymode(folder, staging)  # whoever can read the folder may have to read through its links
        new = staging / "new" / folder.resolve().name  # `push_to_hub` names a repository after the folder
        new.mkdir(parents=True)
        if (folder / _MODEL_CARD).is_file():  # PEFT adds to the one that it finds
            shutil.copyfile(folder / _MODEL_CARD, new / _MODEL_CARD)
        yield new
        _publish(new, folder, staging)
    except OSError as error:
        if error.errno is None or (error.filename and staging.name not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, str(folder)) from None  # the hidden folder is about to go
    finally:
        _remove_staging(folder, staging)
        if is_new:
            with suppress(OSError):  # unless it is empty
                folder.rmdir()


def clean_up(folder: Path) -> None:
    """Removes what killed saves have left, and keeps the model that the folder shows."""
    for child in list(folder.iterdir()):
        if _STAGING.fullmatch(child.name) and child.is_dir() and not child.is_symlink():
            _remove_staging(folder, child)


def _publish(new: Path, folder: Path, staging: Path) -> None:
    names = _files_in(new)
    for name in names:
        with (new / name).open("rb+") as stream:
            os.fsync(stream.fileno())
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    outdated = _outdated_weights(folder, names)
    try:
        _link_to_old_contents(folder, staging, names + outdated)
        _set_link(staging / _CURRENT, new.relative_to(staging), staging)
    except OSError:  # Windows and some mounts have no links
        _replace_links(folder, staging)
        for name in names:
            (new / name).replace(folder / name)
        for name in outdated:
            (folder / name).unlink()


def _link_to_old_contents(folder: Path, staging: Path, names: list[Path]) -> None:
    """A name that has no old contents gets a link to nothing, which readers take for no file."""
    old = staging / "old"
    old.mkdir()
    (staging / _CURRENT).symlink_to(old.name)
    for name in names:
        if (folder / name).exists():
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((folder / name).resolve(), old / name)
    for name in names:
        target = os.path.relpath(staging.resolve() / _CURRENT / name, (folder / name).parent.resolve())
        _set_link(folder / name, Path(target), staging)


def _set_link(link: Path, target: Path, staging: Path) -> None:
    (staging / "link").symlink_to(target)
    (staging / "link").replace(link)


def _remove_staging(folder: Path, staging: Path) -> None:
    _replace_links(folder, staging)
    shutil.rmtree(staging, ignore_errors=True)


def _replace_links(folder: Path, staging: Path) -> None:
    """Puts its file in the place of each link into `staging`, or removes it if it has none."""
    for name in {*_files_in(staging / "old"), *(name for new in staging.glob("new/*") for name in _files_in(new))}:
        link = folder / name
        if link.is_symlink() and staging.name in link.readlink().parts:
            if (staging / _CURRENT / name).exists():
                (staging / _CURRENT / name).replace(link)
            else:
                link.unlink()


def _files_in(folder: Path) -> list[Path]:
    return sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())


def _outdated_weights(folder: Path, names: list[Path]) -> list[Path]:
    """Such as model.safetensors beside a new model-00001-of-00002.safetensors, which a loader would prefer."""
    families = {_family(name) for name in names if _WEIGHTS.search(name.name)}
    parents = {family.parent for family in families}
    present = {parent / file.name for parent in parents for file in (folder / parent).iterdir() if file.is_file()}
    rivals = [name for name in present - {*names} if _WEIGHTS.search(name.name) and _family(name) in families]
    # Loaders prefer safetensors to a pickle, and a file such as model.bin may be another program's.
    pickled = {_family(name) for name in names if ".bin" in name.suffixes}
    return sorted(name for name in rivals if ".bin" not in name.suffixes or _family(name) in pickled)


def _family(name: Path) -> Path:
    return name.parent / f"{_LAYOUT.sub('', name.name)}.weights"
