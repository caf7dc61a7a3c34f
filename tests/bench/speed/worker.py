"""One side of one comparison, in a process of its own. It is asked for one repetition at a time, on standard input."""

import json
import os
import resource
import sys
import time


def _timed(function):
    began = time.perf_counter()
    amount = function()
    return amount, time.perf_counter() - began


def _peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as file:  # on Linux, getrusage starts from the parent's peak
        return next(1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM"))


def serve(works):
    """Each of `works` takes the job, and yields (label, function) for every setting that is worth trying.

    A function does some work and returns how much. The first call's extra time counts as compiling.
    """
    job = json.loads(sys.argv[1])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    best = None
    for label, function in works[job["work"]](job):
        _, first = _timed(function)
        amount, seconds = min((_timed(function) for _ in range(job.get("trials", 1))), key=lambda trial: trial[1])
        if not best or amount / seconds > best[0]:
            best = amount / seconds, function, {"setting": label, "compile": max(0, first - seconds)}
    print(json.dumps(best[2]), file=answers)
    for _ in sys.stdin:
        amount, seconds = _timed(best[1])
        print(json.dumps({"rate": amount / seconds, "peak": _peak_bytes()}), file=answers)
