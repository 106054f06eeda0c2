"""A step that raises after it has emitted, and is taken again in the same attempt."""

import pytest

import perdure
from perdure import current_activity, testing

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("attempts", [1, 2])
async def test_its_new_items_replace_the_old(attempts):
    app, endings = perdure.App(), [None, "was 1"]

    async def generate() -> None:
        await current_activity().emit("text", "it")
        if (ending := endings.pop(0)) is None:
            raise ConnectionError
        await current_activity().emit("text", ending)

    @app.activity(retry=perdure.Retry(attempts))
    async def answer() -> None:
        activity = current_activity()
        await activity.emit("text", "so")
        try:
            await activity.step("generate", generate)
        except ConnectionError:
            await activity.step("generate", generate)
        if activity.attempt < attempts:
            raise OSError

    async with testing.open(app) as rt:
        ref = await rt.spawn(answer)
        await ref.result()
        assert [item.value async for item in ref.stream("text")] == ["so", "it", "was 1"]
