import os
import threading
from concurrent.futures import ThreadPoolExecutor

from pytest_cudarepro._util import processes


def test_a_thread_is_not_taken_for_a_process():
    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(threading.get_native_id).result()
        assert processes._is_process(os.getpid()) and not processes._is_process(thread)
        assert not processes._reap(thread)
