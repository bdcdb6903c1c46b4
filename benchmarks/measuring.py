"""Time and memory, measured side by side."""

import ctypes
import gc
import re
import time
from pathlib import Path

import torch


def seconds(work):
    time.sleep(0.3)  # idle threads of one library spin for a while, and would slow the next
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def fastest(rounds, **works):
    """The least time of each. They take turns, so that a busy spell on the machine hits all alike."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in works}


def megabytes(field):
    """Of this process: VmRSS now, or VmHWM at its peak. Linux only."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def cost(work):
    """Seconds, and the most megabytes held beyond what was held before. Linux only."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    return seconds(work), megabytes("VmHWM") - before
