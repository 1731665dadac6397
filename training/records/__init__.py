"""What a run leaves besides its checkpoint: the log, the metrics and the summary."""

from halfstep.training.records.logs import Metrics, json_safe, run_log

__all__ = ["Metrics", "json_safe", "run_log"]
