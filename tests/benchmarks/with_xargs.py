"""The floor: no scheduler at all."""

import subprocess

import common as c


def xargs(slots, program, words):
    command = ["xargs", "-P", str(slots), "-n", "1", program]
    return c.timed(lambda: subprocess.run(command, input="\n".join(words), text=True, check=True))


if __name__ == "__main__":
    c.drive(
        {
            "commands": lambda: c.TASKS / xargs(c.SLOTS, "/bin/true", ["x"] * c.TASKS),
            "sleeps": lambda: c.sleep_efficiency(
                xargs(c.SLEEP_SLOTS, "/bin/sleep", ["0.1"] * c.SLEEPS)
            ),
        }
    )
