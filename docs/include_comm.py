"""Lets the API reference find `halfstep.comm`, which it would pass over because it has no `__init__.py`."""

from __future__ import annotations

from typing import Any

import griffe


class IncludeComm(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name == "halfstep":
            comm = pkg.members.setdefault("comm", griffe.Module("comm", parent=pkg))
            for name in "bmuf", "ddp", "flat", "reducer":
                path = pkg.filepath.parent / "comm" / f"{name}.py"
                comm.set_member(name, griffe.visit(name, path, path.read_text(encoding="utf-8"), parent=comm))
