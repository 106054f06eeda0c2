"""The `perdure` command.

So that `--help` is quick, these modules import the runtime, anyio and rich only to use them.
"""

import click

from perdure.cli import (
    demo,
    looking,
    repairing,
    scheduling,
    serving,
    show,
    steering,
    tailing,
    upkeep,
)
from perdure.cli.program import Program


@click.group("perdure", cls=Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="perdure", message="perdure %(version)s")
def main() -> None:
    """Run, inspect and repair durable actors.

    STORE is the path of an SQLite file, or a postgresql:// URL.
    """


for _command in (
    *(demo.demo, serving.worker, serving.ui),
    *(looking.list_actors, show.show, looking.history, tailing.tail, looking.stats),
    looking.workers,
    *(steering.spawn, steering.send, steering.signal, steering.ask, steering.result),
    *(repairing.cancel, steering.terminate, repairing.resume, steering.skip, steering.redrive),
    *(repairing.retry, repairing.rewind),
    *(scheduling.schedules, scheduling.pause, scheduling.resume, scheduling.run),
    *(upkeep.replay, upkeep.check, upkeep.migrate, upkeep.copy, upkeep.prune, upkeep.delete),
):
    main.add_command(_command)
