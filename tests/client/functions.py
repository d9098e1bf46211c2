"""For executors to call. Other processes import these by name."""

import os
import time


def echo(*arguments, **keywords):
    return arguments, keywords


def fail(error):
    raise error


def pass_gate(path, value=None):
    path.with_suffix(".reached").touch()
    while not path.exists():
        time.sleep(0.02)
    return value


def mark(path):
    path.touch()


def unpicklable():
    return (letter for letter in "abc")


def process_and_gpus(*_):
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


def rank():
    return int(os.environ["RANK"])


def meet(folder):
    """Waits for the other ranks. Each leaves a file that is named after its pid."""
    (folder / f"{os.getpid()}.pid").touch()
    while len(list(folder.glob("*.pid"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)
