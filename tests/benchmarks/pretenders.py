"""Workers that speak the real protocol, and report each task as done the moment it arrives.

`pretenders.py FIRST END` starts those with these numbers. It prints `ready` once all have joined,
and runs until its input closes.
"""

import itertools
import os
import resource
import select
import sys
import time

import zmq

from pilot.protocol import features, wire
from pilot.protocol import messages as m
from pilot.protocol.access import find_server
from pilot.protocol.connection import dial
from pilot.protocol.folder import Folder
from pilot.version import __version__

CPUS, GROUP = 16, 5


def _code(message):
    return m.Frame(0, 0, [message]).fields()[2][0][0]


_ENDED, _WELCOME = _code(m.Ended(0)), _code(m.Welcome(0, 0, 0))
_RUN = _code(m.Run._make([0] * len(m.Run._fields)))


class Pretender:
    def __init__(self, access, number):
        self.socket = dial(access, 60).socket
        self.is_welcome = False
        self._sent = 0
        profile = m.Profile(
            os.urandom(8).hex(), f"n{number}", 1, CPUS, mem=1 << 40, group=str(number // GROUP)
        )
        profile = profile._replace(version=__version__, features=tuple(features.OF_THIS_RELEASE))
        self.send(m.Frame(0, 0, [m.Hello(profile, None, (), ())]).fields()[2])

    def send(self, coded):
        self.socket.send(wire.encode(wire.LINK, 1, self._sent, coded))
        self._sent += 1

    def answer(self):
        # Unchecked and undecoded, so that one process can keep up with the server.
        while self.socket.get(zmq.EVENTS) & zmq.POLLIN:
            messages = wire.decode(self.socket.recv())[1][2]
            self.is_welcome |= any(code == _WELCOME for code, _ in messages[:1])
            ended = [
                (_ENDED, m.Ended(body[0], m.EXIT, 0, None, 0.001))
                for code, body in messages
                if code == _RUN
            ]
            if ended:
                self.send(ended)


def main(numbers):
    count = len(numbers)
    os.nice(10)  # real workers would take no CPU from the login node
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 2 * count + 16)
    access, poller = find_server(Folder()), select.epoll()
    workers = {each.socket.fileno(): each for each in (Pretender(access, n) for n in numbers)}
    for descriptor, worker in workers.items():
        poller.register(descriptor, select.EPOLLIN)
        while not worker.is_welcome:
            worker.socket.poll()
            worker.answer()
    poller.register(0, select.EPOLLIN)
    print("ready", flush=True)
    # One heartbeat at a time, evenly spread: the dearest pattern for the server.
    step = m.heartbeat_interval(120) / count
    rota, next_beat = itertools.cycle(workers.values()), time.monotonic()
    while True:
        for descriptor, _ in poller.poll(max(next_beat - time.monotonic(), 0)):
            if descriptor == 0:
                return
            workers[descriptor].answer()
        while time.monotonic() >= next_beat:
            next_beat += step
            worker = next(rota)
            worker.send([])
            worker.answer()


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:])))
    os._exit(0)
