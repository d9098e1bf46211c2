"""Three chains of two jobs, each chosen from the last one's output. Run: python with_asyncio.py"""

import asyncio

from pilot import AsyncClient


async def output_of(pq, *command):
    job = await pq.submit(command, time="1m")
    if await job.wait() != "finished":
        raise SystemExit(await job.why())
    return (await job.logs()).strip()


async def fourth_power(pq, number):
    square = await output_of(pq, "expr", number, "*", number)
    return await output_of(pq, "expr", square, "*", square)


async def main():
    async with AsyncClient() as pq:
        print(*await asyncio.gather(*(fourth_power(pq, number) for number in (2, 3, 4))))


asyncio.run(main())
