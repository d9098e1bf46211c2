"""Runs on the far host, and forwards a fixed port there to the SSH tunnel's changing one.

Workers cannot use the tunnel's port directly: sshd listens only on loopback, and keeps that port
long after a connection has silently died. The relay exits as soon as the server falls silent.

It is run by the host's own Python, which may be as old as 3.6. It holds no key.
Arguments: the tunnel's port, the port to prefer (or 0), and the address to listen on.
"""

import asyncio
import fcntl
import json
import os
import random
import resource
import select
import socket
import struct
import sys
import threading

SILENCE = 20.0
_STEADY_PORTS = range(20000, 32000)  # below those that the kernel hands out
_SIOCGIFADDR = 0x8915


def _listen(address: str, preferred: int) -> socket.socket:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for port in filter(None, [preferred, *random.sample(_STEADY_PORTS, 50)]):
        try:
            listener.bind((address, port))
        except OSError:
            continue
        return listener
    sys.exit("no port is free")


def _own_addresses() -> "list[str]":
    found = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # it has none
                continue
            found.append(socket.inet_ntoa(reply[20:24]))
    return found


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while not reader.at_eof():
            writer.write(await reader.read(1 << 16))
            await writer.drain()
    except OSError:
        pass
    finally:
        writer.close()


def _end_with_the_server() -> None:
    while select.select([0], [], [], SILENCE)[0] and os.read(0, 4096):
        pass
    os._exit(0)


def main(tunnel_port: int, preferred_port: int, address: str) -> None:
    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", tunnel_port)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = _listen(address, preferred_port)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.run_until_complete(asyncio.start_server(join, sock=listener, backlog=4096))
    addresses = _own_addresses() if address == "0.0.0.0" else [address]
    print(json.dumps({"port": listener.getsockname()[1], "addresses": addresses}), flush=True)
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
