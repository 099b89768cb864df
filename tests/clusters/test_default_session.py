"""Which session a device name refers to, when threads and coroutines open their own."""

import asyncio
import concurrent.futures
import contextlib

import farhand as fh
from tests.faults.rig import meanwhile
from tests.support import W0, W1


def owner(**where):
    return fh.ones(1, **where).device._owner


@contextlib.contextmanager
def request(cluster):
    """Gives a session that another thread has opened, and a way to call a function there."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:

        def there(function, *arguments, **options):
            return thread.submit(function, *arguments, **options).result()

        with contextlib.closing(there(fh.connect, cluster)) as session:
            yield session, there


def test_each_thread_keeps_the_session_that_it_opened(cluster):
    with fh.connect(cluster) as session:
        with request(cluster) as (first, in_first), request(cluster) as (second, in_second):
            x = fh.ones(3, device=W0)
            assert in_first(owner, device=W0) is first
            assert in_second(owner, device=W0) is second
            assert meanwhile(lambda: owner(device=W0)).result() is session
        assert x.tolist() == [1, 1, 1]


def test_each_coroutine_keeps_its_own_and_hands_it_to_its_children(cluster):
    async def serve(both_open):
        with fh.connect(cluster) as own:
            await both_open.wait()
            assert owner(device=W0) is own
            assert await asyncio.to_thread(owner, device=W0) is own
            assert meanwhile(lambda: owner(device=W0)).result() is session

    async def serve_two():
        both_open = asyncio.Barrier(2)
        await asyncio.gather(serve(both_open), serve(both_open))

    with fh.connect(cluster) as session:
        asyncio.run(serve_two())


def test_a_with_block_takes_over_a_session_that_was_opened_elsewhere(cluster):
    with fh.connect(cluster) as outer:
        with meanwhile(fh.connect, cluster).result() as inner:
            assert owner(device=W0) is inner
        assert owner(device=W0) is outer


def test_a_default_device_does_not_lead_into_another_threads_session(cluster):
    with fh.connect(cluster) as session:
        fh.set_default_device(W0)
        with request(cluster) as (other, there):
            assert there(owner) is other
            there(fh.set_default_device, W1)
            assert there(fh.ones, 1).device == there(fh.find_device, W1)
            assert owner() is session
        assert fh.ones(1).device == W0
    assert owner() is None


def test_device_names_in_a_function_refer_to_the_session_of_its_caller(cluster):
    @fh.function
    def make():
        with fh.device(W0):
            return fh.ones(2) * 2

    with fh.connect(cluster) as session:
        with request(cluster) as (other, there):
            for _ in range(2):
                assert there(make).device._owner is other
                x = make()
                assert x.device._owner is session
            assert make.trace_count == 2
        assert x.tolist() == make().tolist() == [2, 2]


def test_a_scheduler_stays_with_its_session(cluster):
    with fh.connect(cluster) as session, fh.Scheduler() as scheduler, fh.connect(cluster):
        seen = []
        spy = scheduler.per_worker(lambda task: seen.append(owner(device=W1)) or fh.ones(1))
        scheduler.submit(fh.sum, spy).result()
    assert seen == [session]
