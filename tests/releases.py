"""Installs an earlier release from this repository's history, and upgrades it in place."""

import os
import site
import subprocess
import sys
import venv

import pytest

from tests.support import REPOSITORY, until

# The commit of each release that today's pq must be able to take over from.
RELEASES = {"0.1.0": "547b176"}

# Reads one line of Python at a time, and answers each with its value or its error.
_DRIVER = """
import sys
names = {}
for line in sys.stdin:
    try:
        try:
            code = compile(line, "line", "eval")
        except SyntaxError:
            code = compile(line, "line", "exec")
        print(repr(eval(code, names)), flush=True)
    except Exception as error:
        print(repr(f"{type(error).__name__}: {error}"), flush=True)
"""


def build_wheel(folder, commit=None):
    """Of that commit, or of the working tree."""
    source = REPOSITORY
    if commit:
        archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
        if archive.returncode:
            message = f"commit {commit} is missing. Use a clone with the whole history."
            (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
        source = folder / "source"
        source.mkdir()
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=source, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Installation:
    """A virtual environment that `pq` uses. It borrows pq's dependencies from the tests' own."""

    def __init__(self, pq, first, latest):
        self._pq, self._latest = pq, latest
        folder = pq.cwd.parent / "venv"
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        (self.packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        pq.env["PATH"] = f"{folder}/bin:{pq.env['PATH']}"
        self._install(first, "--ignore-installed")

    def upgrade(self):
        self._install(self._latest, "--upgrade")

    def driver(self):
        """A Python program that runs on. Call the result with a line, to get that line's value."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self._pq.spawn_program(self.python, "-c", _DRIVER, **pipes)

        def run(line):
            print(line, file=process.stdin, flush=True)
            return eval(process.stdout.readline())

        return run

    def _install(self, wheel, how):
        pip = [self.python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
        subprocess.run([*pip, how, wheel], cwd="/", check=True, capture_output=True)


def until_connected(pq, count):
    """The live workers, once that many are connected."""

    def connected():
        workers = pq.json("worker", "list")
        return sum(worker["state"] != "suspect" for worker in workers) >= count and workers

    return until(connected, what=f"{count} connected workers")
