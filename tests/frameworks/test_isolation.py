"""Kernels in a forked process."""

import subprocess
import sys

import pytest

# A thread-local object whose destructor holds a lock for a while, as MKL's do.
LIBRARY = """
#include <atomic>
#include <chrono>
static std::atomic<int> locked;
struct Buffers {
    ~Buffers() {
        auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
        while (std::chrono::steady_clock::now() < end) {}
        locked = 0;
    }
};
extern "C" void use() { thread_local Buffers buffers; locked = 1; }
extern "C" int is_locked() { return locked; }
"""

PROGRAM = """
import ctypes, sys, threading
from pytest_msprobe.frameworks import isolation

isolation._THREAD_EXIT_SECONDS = 60
library = ctypes.CDLL(sys.argv[1])
thread = threading.Thread(target=library.use)
thread.start()
thread.join()
print(isolation.Worker(library.is_locked, forked=True).call(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_fork_copies_no_lock_of_a_thread_that_is_ending(tmp_path):
    library = tmp_path / "locks.so"
    compiler = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=LIBRARY, text=True, check=True)
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, library], text=True) == "0\n"
