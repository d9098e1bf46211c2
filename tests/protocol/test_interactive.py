import random

import pytest

from pilot.protocol import interactive as talk
from pilot.worker.process.ptrace import ptrace_note


@pytest.mark.parametrize("seed", range(20))
def test_a_line_delivers_each_message_once_and_in_order_whatever_is_lost(seed):
    chance = random.Random(seed).random
    in_flight, arrived = ([], []), ([], [])
    lines = [talk.Line(in_flight[1 - end].append) for end in (0, 1)]
    messages = [talk.Data(talk.STDOUT, b"%d" % number) for number in range(100)]

    def deliver(loss):
        for end in (0, 1):
            while in_flight[end]:
                packet = in_flight[end].pop(0)
                if chance() >= loss and (message := lines[end].take(packet)):
                    arrived[end].append(message)

    for message in messages:
        for line in lines:
            line.send(message)
            if chance() < 0.1:
                line.beat()
        deliver(loss=0.3)
    for _ in range(3):
        for line in lines:
            line.beat()
        deliver(loss=0)
    assert arrived == (messages, messages)
    assert all(line.is_confirmed for line in lines)


@pytest.mark.parametrize(
    ("scope", "program", "said"),
    [("1", "/bin/gdb", "PR_SET_PTRACER"), ("2", "py-spy", "cannot attach")],
)
def test_a_debugger_is_told_what_yama_forbids(tmp_path, scope, program, said):
    file = tmp_path / "scope"
    assert ptrace_note([program], file) is None
    file.write_text("0\n")
    assert ptrace_note([program], file) is None
    file.write_text(scope)
    assert said in ptrace_note([program], file)
    assert ptrace_note(["ls"], file) is None
