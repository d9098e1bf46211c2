"""The relay and its session, through an `ssh_command` that runs them on this host."""

import asyncio
import os
import shutil
import subprocess
from functools import partial
from unittest.mock import Mock

import pytest

from autoalloc.backends.base import BackendError
from autoalloc.backends.host import Unanswered
from autoalloc.backends.ssh import relay
from autoalloc.backends.ssh.connection import SshConnection
from autoalloc.backends.ssh.login import log_in
from autoalloc.backends.ssh.login_shell import LoginShell
from autoalloc.backends.ssh.settings import Destination
from autoalloc.backends.ssh.transport import Denied

TEXT = "é 'a' \"b\" $c !d \\\n}\n"


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    """Makes a program that is not OpenSSH, and runs these lines before the command."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def make(lines=""):
        path = tmp_path / "not ssh"
        path.write_text(f'#!/bin/bash\n[[ $1 == far ]] || exit 1\n{lines}\nexec sh -c "$2"\n')
        path.chmod(0o755)
        return "'~/not ssh'"

    return make


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("me@far:22", ["-p", "22", "me@far"]),
        ("me@uni.edu@far", ["me@uni.edu@far"]),
        ("fd00::1", ["fd00::1"]),
        ("me@[fd00::1]", ["me@fd00::1"]),
        ("ssh://[fd00::1]:2222", ["-p", "2222", "fd00::1"]),
    ],
)
def test_destinations(text, arguments):
    assert Destination.parse(text).arguments == arguments


@pytest.mark.parametrize(
    ("name", "command", "words"),
    [
        ("-V", "false", "for an option"),
        ("far:70000", "false", "not a port"),
        ("far", "ssh 'open", "quotation"),
        ("far", "/no/such/ssh", "Cannot run /no/such/ssh"),
    ],
)
def test_what_can_never_work_is_denied(name, command, words):
    with pytest.raises(Denied, match=words):
        run(log_in(name, command))


def test_frames_are_found_among_noise_and_damage_is_noticed():
    frames, data = relay.Frames(), b"Hi\0" + relay.frame(relay.DATA, 7, b"abc") + b"x" * 99
    found = [frame for byte in data * 2 for frame in frames.feed(bytes([byte]))]
    assert found == [(relay.DATA, 7, b"abc")] * 2
    with pytest.raises(ValueError, match="something else"):
        list(frames.feed(data.replace(b"abc", b"a!bc")))


@pytest.mark.parametrize(
    ("start_up", "profile", "value"),
    [
        ("printf Welcome; read -r _", "printf Hi; read -r _; export FROM=bash", "bash"),
        ("", "(sleep 5 &); export FROM=bash", "bash"),
        ("exec sh", "exec sh -l", "sh"),
        ("exec zsh", "read -r _; exec zsh -l", "zsh"),
        ("exec tcsh", "exec tcsh -l", "tcsh"),
        ("", "export FROM=bash; exit", ""),
        ("", "exec unshare -U sh -l", "sh"),  # as after newgrp, it may not look into its parent
    ],
)
def test_commands_run_whatever_the_login_files_do(ssh, tmp_path, start_up, profile, value):
    if value and not shutil.which(value):
        pytest.skip(f"{value} is not installed")
    if "unshare" in profile and subprocess.run(["unshare", "-U", "true"]).returncode:
        pytest.skip("user namespaces are not allowed")
    (tmp_path / ".bash_profile").write_text(profile)
    (tmp_path / ".profile").write_text("export FROM=sh")
    (tmp_path / ".zprofile").write_text("export FROM=zsh")
    (tmp_path / ".login").write_text("setenv FROM tcsh\n")
    script = (
        """printf %s "$input" | in_login_shell 'cat; printf "%s|" "$FROM" "$@"; exit 3' "$@" """
    )

    async def scenario():
        connection = SshConnection("far", ssh(start_up))
        try:
            return await LoginShell(connection).run(script, [TEXT, ""], TEXT)
        finally:
            connection.close()

    done = run(scenario())
    assert (done.code, done.stdout, done.stderr) == (3, f"{TEXT}{value}|{TEXT}||", "")


def test_a_refused_login_is_not_repeated_until_somebody_asks(ssh, tmp_path):
    command = ssh("echo >>~/logins; echo 'Permission denied (publickey).' >&2; exit 255")

    async def scenario():
        connection = SshConnection("far", command)
        for _ in range(3):
            with pytest.raises(Denied, match="accepts none of your SSH keys"):
                await connection.run("true")
        ssh("echo 'Connection refused' >&2; exit 255")
        connection.forget_refusal()
        with pytest.raises(BackendError, match="Cannot reach far over SSH: Connection refused"):
            await connection.run("true")

    run(scenario())
    assert (tmp_path / "logins").read_text() == "\n"


def test_a_connection_that_is_not_read_holds_up_no_other(ssh):
    data = os.urandom(20 << 20)

    async def send(reader, writer):
        writer.write(data)
        writer.close()

    async def scenario():
        link = await log_in("far", ssh())
        server = await asyncio.start_server(send, "127.0.0.1", 0)
        try:
            async with link.listening(False, 0, server.sockets[0].getsockname()) as entrance:
                assert entrance.addresses == ["127.0.0.1"]
                ends = [await asyncio.open_connection("127.0.0.1", entrance.port) for _ in "ab"]
                assert (await link.run("echo ok")).stdout == "ok\n"
                for reader, writer in reversed(ends):
                    assert await reader.read() == data
                    writer.close()
        finally:
            link.close()
            server.close()

    run(scenario())


def test_loud_connections_share_one_window_so_that_commands_get_through():
    written = []

    async def scenario():
        streams, sink = relay.Streams(written.append), Mock()

        async def connect(reader):
            return reader, sink

        for number in range(40):
            reader = asyncio.StreamReader()
            reader.feed_data(bytes(3 << 20))
            streams.add(number, partial(connect, reader))
        for _ in range(10):  # nothing waits for more than its turn
            await asyncio.sleep(0)
        streams.close()

    run(scenario())
    frames = list(relay.Frames().feed(b"".join(written)))
    assert {number for kind, number, _ in frames if kind == relay.DATA} == set(range(40))
    assert sum(len(data) for *_, data in frames) < 12 << 20


def test_a_script_that_was_given_up_is_ended(ssh):
    async def scenario():
        link = await log_in("far", ssh())
        try:
            with pytest.raises(Unanswered):
                await link.run("echo $$ >~/pid; sleep 40", timeout=0.5)
            await link.run('while kill -0 "$(cat ~/pid)"; do sleep 0.05; done', timeout=20)
        finally:
            link.close()

    run(scenario())
