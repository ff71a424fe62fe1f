"""One turn with no server: python example/embedded.py"""

import asyncio
import os

from hal_engine import User, create_hal_engine


async def main() -> None:
    async with create_hal_engine(provider=os.environ.get("HAL_MODEL", "mock")) as engine:
        chat = await engine.create_session(User("ada"))
        result = await chat.run_turn("Good morning!")
        print(result.error.message if result.error else result.text)


if __name__ == "__main__":
    asyncio.run(main())
