"""What every command shares: its store, its event loop, and how it fails."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import click

import perdure
from perdure.cli.arguments import IMPORTED, LIMIT, LOCATION
from perdure.describe.commands import without_passwords
from perdure.describe.text import escape

T = TypeVar("T")


@dataclass(frozen=True)
class Store:
    location: str
    plugins: Sequence[object]
    limits: perdure.Limits

    def connect(
        self, create: bool = False, read_only: bool = False
    ) -> AbstractAsyncContextManager[perdure.Client]:
        own: dict[str, Any] = {"plugins": self.plugins, "limits": self.limits}
        return perdure.connect(self.location, create=create, read_only=read_only, **own)


class Program(click.Group):
    """Ends every expected error with one line that holds no password."""

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> NoReturn:
        args = sys.argv[1:] if args is None else args
        # JSON is UTF-8 whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        options["standalone_mode"] = False
        message = None
        try:
            code = super().main(args, *rest, **options)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            code = error.exit_code
        except click.Abort:
            code = 130
        except click.ClickException as error:
            message, code = error.format_message(), error.exit_code
            if isinstance(error, click.UsageError) and error.ctx:
                message += f" (see {error.ctx.command_path} --help)"
        except (perdure.PerdureError, OSError) as error:
            message, code = str(error), 1
        if message is not None:
            click.echo(f"Error: {escape(without_passwords(message, args))}", err=True)
        sys.exit(code)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        finally:
            sys.stdout.flush()  # Here click still makes a closed pipe a quiet exit.

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class Command(click.Command):
    """Takes a negative number for an argument, and says how to pass any other leading dash."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption as error:
            if not re.fullmatch(r"-\d", error.option_name):
                hint = " An argument that starts with a dash goes after --."
                ctx.fail(error.format_message() + ("" if error.possibilities else hint))
        ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)


def store_command(
    name: str | None = None, *, store: str = "STORE", json: bool = True
) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command of a function, `async` or not, whose first parameter is a `Store`."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def callback(
            location: str, plugin: Sequence[object], set_limit: Sequence[Any], **options: Any
        ) -> None:
            opened = Store(location, plugin, perdure.Limits(**dict(set_limit)))
            call = functools.partial(function, opened, **options)
            run(call) if inspect.iscoroutinefunction(function) else call()

        first = click.Argument(["location"], type=LOCATION, metavar=store)
        command = click.command(name, cls=Command, params=[first])(callback)
        if json:
            json_option(command)
        plugin_option(command)
        return limit_option(command)

    return decorate


def run(function: Callable[[], Awaitable[T]], backend: str = "asyncio") -> T:
    import anyio

    return anyio.run(function, backend=backend)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", is_flag=True, help="Do not ask first.")
plugin_option = click.option(
    "--plugin", type=IMPORTED, multiple=True, help="Use a plugin that has no entry point."
)
limit_option = click.option(
    "--set-limit", type=LIMIT, multiple=True, help="Change a limit, such as payload=16777216."
)
