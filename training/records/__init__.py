"""What a run leaves besides its checkpoint: the log, the metrics and the summary."""
