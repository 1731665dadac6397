"""`halfstep-report`: compares the runs in a folder with fp32."""

from halfstep.training.report.cli import main

__all__ = ["main"]
