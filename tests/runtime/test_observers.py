from stages import Note, Probe

from pipeflow import BaseObserver, open_pipeline


async def test_an_async_observer_keeps_up_with_a_long_burst():
    class Counter(BaseObserver):
        handles, count = (Note,), 0

        async def on_push_frame(self, pushed):
            self.count += 1

    counter = Counter()
    async with open_pipeline([Probe() for _ in range(9)], observers=[counter]) as pipeline:
        await pipeline.queue_frames([Note() for _ in range(3000)])
    assert counter.count == 30_000
