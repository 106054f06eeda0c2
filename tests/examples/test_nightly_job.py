from datetime import time
from zoneinfo import ZoneInfo

from cli.running import read_until
from examples.launching import launch

import perdure


def test_it_queues_with_no_worker_and_gets_the_result_once_one_runs(tmp_path):
    folder, data = tmp_path / "examples", tmp_path / "data"
    folder.mkdir()
    data.mkdir()
    for size in (100, 23):
        (data / f"{size}.bin").write_bytes(bytes(size))

    with launch("nightly_job.py", "python nightly_job.py", folder, "../data") as script:
        read_until(script.stdout, "queued measure-")
        with launch("nightly_job.py", "perdure worker jobs.db nightly_job:app", folder):
            assert script.stdout.read() == "Usage(files=2, bytes=123)\n"
        assert script.wait() == 0

    with perdure.connect_sync(folder / "jobs.db") as client:
        [schedule] = client.schedules()
    assert (schedule.actor, schedule.args) == ("measure", [str(data.resolve())])
    # The night that the clocks go forward has no 02:30.
    assert schedule.due.astimezone(ZoneInfo("Europe/Oslo")).time() in (time(2, 30), time(3))
