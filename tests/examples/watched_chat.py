"""The chat service, with a model that reports each request and hangs at the word in HANG_AT."""

import asyncio
import os

import chat_service
from chat_service import agent, api, fake_model

__all__ = ["api"]


async def watched(messages, info):
    text = ""
    async for piece in fake_model(messages, info):
        if piece == os.environ.get("HANG_AT"):
            print(f"model hangs: {text}", flush=True)
            await asyncio.Event().wait()
        text += piece if isinstance(piece, str) else ""
        yield piece
    print(f"model finished: {text}", flush=True)


agent.model.stream_function = watched
chat_service.SECONDS_PER_WORD = 0.005
