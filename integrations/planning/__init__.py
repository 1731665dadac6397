"""Works out which settings fit in a GPU's memory, without allocating any."""

from halfstep.integrations.planning.plan import MemoryPlan, PlannedSetting, plan_memory

__all__ = ["MemoryPlan", "PlannedSetting", "plan_memory"]
