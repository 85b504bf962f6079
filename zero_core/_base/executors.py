"""Work for other threads, which a rank may still have after its program has ended, while it serves the others."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


def submit(executor: ThreadPoolExecutor, work: Callable[[], None]) -> Future:
    """Executors take no work once the main thread has returned. It then runs here, and its errors are raised here."""
    try:
        return executor.submit(work)
    except RuntimeError:
        work()
        done: Future = Future()
        done.set_result(None)
        return done
