"""Which tasks the counts by name leave out. tests/inspector/test_views.py has real crashes."""

import pytest
from ray.core.generated import common_pb2, gcs_pb2

from ray_notebook.engine.task_events import count_tasks

JOB = b"\x01\0\0\0"
BY_THE_DRIVER = "The worker died unexpectedly while executing this task."
IDLE_WORKER_LEFT = "Worker running the task (ab) died with exit_type: 1 with error_message: it was idle"
WORKER_CRASHED = "Worker running the task (ab) died with exit_type: 0 with error_message: connection error"
DRIVER_LEFT = "Job finishes (01000000) as driver exits. Marking all non-terminal tasks as failed."


def counted(status, error_text, *, ended):
    event = gcs_pb2.TaskEvents(job_id=JOB, task_info={"name": "load", "type": common_pb2.NORMAL_TASK})
    event.state_updates.state_ts_ns[status] = 1
    event.state_updates.error_info.error_message = error_text
    return len(count_tasks([event.SerializeToString()], {JOB} if ended else (), lambda name, job_id: False).groups)


@pytest.mark.parametrize(
    ("status", "error_text", "while_alive", "after_the_end"),
    [
        (common_pb2.FINISHED, "", 1, 1),
        (common_pb2.RUNNING, "", 1, 0),
        (common_pb2.FAILED, BY_THE_DRIVER, 1, 1),
        (common_pb2.FAILED, WORKER_CRASHED, 1, 0),
        (common_pb2.FAILED, IDLE_WORKER_LEFT, 0, 0),
        (common_pb2.FAILED, DRIVER_LEFT, 0, 0),
    ],
)
def test_a_task_is_left_out_only_if_its_driver_never_reported_its_end(status, error_text, while_alive, after_the_end):
    assert counted(status, error_text, ended=False) == while_alive
    assert counted(status, error_text, ended=True) == after_the_end
