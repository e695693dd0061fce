"""A scheduler plugin that keeps every task as it was sent."""

import cloudpickle
from distributed import SchedulerPlugin


class Recorder(SchedulerPlugin):
    name = "recorder"

    def __init__(self):
        self.tasks = []

    def update_graph(self, scheduler, *, tasks, **_):
        known = [scheduler.tasks[key] for key in tasks if key in scheduler.tasks]
        self.tasks += [cloudpickle.dumps(task.run_spec) for task in known]


def recorded(dask_scheduler):
    return dask_scheduler.plugins[Recorder.name].tasks
