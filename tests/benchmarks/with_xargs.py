"""The floor: no scheduler at all."""

import subprocess
from functools import partial

import common as c
import spans


def xargs(slots, program, words):
    command = ["xargs", "-P", str(slots), "-n", "1", program]
    return c.timed(lambda: subprocess.run(command, input="\n".join(words), text=True, check=True))


def sleep_each(slots, lengths):
    program, _, file = spans.timed_sleep("")
    words = "".join(f"{length} {file}\n" for length in lengths)
    subprocess.run(
        ["xargs", "-P", str(slots), "-n", "2", program], input=words, text=True, check=True
    )


def big_node():
    rate = c.TASKS / xargs(spans.NODE_SLOTS, "/bin/true", ["x"] * c.TASKS)
    return {"launches": rate} | spans.big_node(partial(sleep_each, spans.NODE_SLOTS))


if __name__ == "__main__":
    c.drive(
        {
            "commands": lambda: c.TASKS / xargs(c.SLOTS, "/bin/true", ["x"] * c.TASKS),
            "uneven": lambda: spans.uneven(partial(sleep_each, spans.UNEVEN_SLOTS)),
            "big_node": big_node,
            "sleeps": lambda: c.sleep_efficiency(
                xargs(c.SLEEP_SLOTS, "/bin/sleep", ["0.1"] * c.SLEEPS)
            ),
        }
    )
