"""The actor that `perdure demo` runs."""

import perdure

READS_PER_INCARNATION = 250

app = perdure.App()


@app.actor
async def collector(ctx: perdure.Context) -> None:
    """Keep every number that it reads, until it reads None."""
    numbers: list[int] = []  # Only in memory, so after a kill it is replay that brings them back.
    ended = False
    while len(numbers) < READS_PER_INCARNATION and not ended:
        match await ctx.race(ctx.receive("numbers", int | None), ctx.sleep(0.01)):
            case (0, None):
                ended = True
            case (0, int(number)):
                numbers.append(number)
    ctx.kv[f"{ctx.incarnation:09}"] = numbers
    if not ended:
        ctx.continue_as_new()
