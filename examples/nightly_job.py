"""A nightly job, queued from blocking code such as a script, a Django view or a Flask route.

From this folder:

    python nightly_job.py ..

That has the parent folder measured at 02:30 each night, and once now. It only writes to the store,
so it waits until a worker does the job, in another terminal or on another day:

    perdure worker jobs.db nightly_job:app
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import perdure

app = perdure.App()
jobs = perdure.connect_sync("jobs.db")  # It opens at its first call, and threads may share it.


@dataclass
class Usage:
    files: int
    bytes: int


@app.activity(retry=perdure.Retry(attempts=3, delay=60), concurrency=1)
def measure(folder: str) -> Usage:
    """A plain `def` runs in a thread, so it may block."""
    sizes = [path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()]
    return Usage(len(sizes), sum(sizes))


def main(folder: Path) -> None:
    # Calling this at every start is safe: the id keeps it to one schedule.
    jobs.schedule("usage", measure, str(folder), cron="30 2 * * *", tz="Europe/Oslo")
    for schedule in jobs.schedules():
        print(f"{schedule.id} is next due at {schedule.due}")

    job = jobs.spawn(measure, str(folder))
    print(f"queued {job.id}", flush=True)
    print(job.result())


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit("usage: python nightly_job.py FOLDER")
    main(Path(sys.argv[1]).resolve())
