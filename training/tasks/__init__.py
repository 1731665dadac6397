"""Tasks: the interface that a model and its data implement, and the built-in language models."""

from halfstep.training.tasks.base import TASKS, Samples, Task, TaskConfig, register_task

__all__ = ["TASKS", "Samples", "Task", "TaskConfig", "register_task"]
