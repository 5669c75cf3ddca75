"""What other processes do to the worker that started this, for so many seconds at each of some moments.

Moments are on the machine's monotonic clock.
"""

import os
import signal
import subprocess
import sys
import time


def run(action, processes, seconds, moments):
    numbers = map(str, (processes, seconds, *moments))
    subprocess.run([sys.executable, "-I", "-S", __file__, action, *numbers], check=True)


def _sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


def pause(processes, seconds, moments):
    """Stop the worker, as a CPU quota or a frozen container does."""
    worker = os.getppid()
    for moment in moments:
        _sleep_until(moment)
        if os.getppid() != worker:  # It has ended, and its id may be another's by now.
            return
        try:
            os.kill(worker, signal.SIGSTOP)
            time.sleep(seconds)
        finally:
            os.kill(worker, signal.SIGCONT)


def spin(processes, seconds, moments):
    """Keep cores busy from orphans, since a capture counts the worker's descendants as part of it."""
    for _ in range(processes):
        if not os.fork():
            block = bytearray(2**18)
            for moment in moments:
                _sleep_until(moment)
                while time.monotonic() < moment + seconds:
                    block.reverse()
            return


if __name__ == "__main__":
    action, processes, seconds, *moments = sys.argv[1:]
    {"pause": pause, "spin": spin}[action](int(processes), float(seconds), list(map(float, moments)))
