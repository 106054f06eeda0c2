"""Commands that run until they are stopped."""

from __future__ import annotations

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, Final

import click

import perdure
from perdure.cli.arguments import AGE, APP, DURATION, IMPORTED, LOCATION
from perdure.cli.program import Command, Store, plugin_option, run, store_command
from perdure.describe.text import escape

log = logging.getLogger("perdure.worker")

_STOP_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT)


@store_command(json=False)
@click.argument("app", type=APP, metavar="MODULE:APP")
@click.option("--tag", "tags", multiple=True, help="Also take activities that have this tag.")
@click.option("--max-resident", type=int, help="Actors to keep in memory.")
@click.option("--max-activities", type=int, help="Activities to run at once.")
@click.option("--lease", type=DURATION, help="How long its work stays its own if it goes silent.")
@click.option("--grace", type=DURATION, help="How long activities may take to finish at a stop.")
@click.option("--retention", type=AGE, help="Remove history and ended actors at this age.")
@click.option("--durability", type=click.Choice(["full", "process"]), help="process skips fsync.")
@click.option("--deps", type=IMPORTED, help="What activities get as current_activity().deps.")
@click.option("--backend", type=click.Choice(["asyncio", "trio"]), default="asyncio")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def worker(store: Store, app: perdure.App, backend: str, log_level: str, **options: Any) -> None:
    """Run an app's actors and activities.

    MODULE is found from the current directory. The store is created if it does not exist, and
    the options default to those of App.open.

    On SIGTERM or SIGINT it hands over its actors, lets running activities finish, and exits.
    A second signal ends it at once.
    """
    with _needing("trio"):
        import_module(backend)
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=log_level.upper(), handlers=[handler])
    given = {name: value for name, value in options.items() if value is not None}
    run(partial(_work, store, app, given), backend)
    log.info("stopped")


async def _work(store: Store, app: perdure.App, options: dict[str, Any]) -> None:
    import anyio

    async def watch(runtime: perdure.Runtime) -> None:
        with suppress(perdure.RuntimeClosed):  # Closing the runtime raises this again.
            await runtime.serve()
        group.cancel_scope.cancel()

    opening = app.open(store.location, plugins=store.plugins, limits=store.limits, **options)
    with anyio.open_signal_receiver(*_STOP_SIGNALS) as signals:
        async with opening as runtime, anyio.create_task_group() as group:
            group.start_soon(watch, runtime)
            log.info("ready")
            received = signal.Signals(await anext(signals))
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            log.info("draining on %s; a second signal stops it at once", received.name)
            group.cancel_scope.cancel()


class _EscapingFormatter(logging.Formatter):
    """Further lines of a record are indented, so that a payload cannot pass for another record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == "perdure.actor":  # The runtime's own messages name their actor.
            record.message = f"{getattr(record, 'actor_id', None)!r}: {record.message}"
        return super().formatMessage(record)

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escape, super().format(record).split("\n")))


@click.command(cls=Command)
@click.argument("store", type=LOCATION)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8642, show_default=True)
@click.option(
    "--token",
    envvar="PERDURE_UI_TOKEN",
    show_envvar=True,
    help="What visitors must present. Any address but loopback needs one.",
)
@click.option("--allow-changes", is_flag=True, help="Let visitors retry, cancel and send.")
@plugin_option
def ui(store: str, plugin: Sequence[object], **options: Any) -> None:
    """Serve the web inspector. It only reads, unless changes are allowed."""
    with _needing("ui"):
        from perdure.inspector import serve
    serve(store, plugins=plugin, **options)


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise click.ClickException(
            f"this needs the {extra} extra: pip install 'perdure[{extra}]' ({error})"
        ) from None
