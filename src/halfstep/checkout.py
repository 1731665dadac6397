"""Finds the packages in a checkout without symlinks, where git has written each link as a text file."""

import sys
from pathlib import Path

_HERE = Path(__file__).parent
if (_HERE / "ops").is_file():
    sys.modules["halfstep"].__path__.append(str(_HERE.parents[1]))
