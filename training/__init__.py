"""The trainer: its loop, tasks, schedules, checkpoints and reports."""
