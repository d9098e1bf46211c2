"""One encrypted connection, made with the ZeroMQ library that pyzmq has brought, through ctypes."""

import ctypes
from importlib.machinery import PathFinder

from pilot.protocol.access import Access

_LOOK_INTERVAL_MS = 100
# From zmq.h.
_PAIR, _DEALER, _DONTWAIT = 0, 5, 1
_LINGER, _RCVTIMEO, _PUBLIC_KEY, _SECRET_KEY, _SERVER_KEY = 17, 27, 48, 49, 50
_CONNECT_RETRIED, _DISCONNECTED = 0x4, 0x200
_Message = ctypes.c_uint64 * 8
_MONITOR = b"inproc://monitor"


class BareSocket:
    """Any failure is an `OSError`, or an `AttributeError` if pyzmq hides the library's names."""

    def __init__(self) -> None:
        """`close` must follow."""
        self._zmq = zmq = _library()
        self._context = ctypes.c_void_p(zmq.zmq_ctx_new())
        self._dealer = ctypes.c_void_p(zmq.zmq_socket(self._context, _DEALER))
        self._monitor = ctypes.c_void_p(zmq.zmq_socket(self._context, _PAIR))

    def connect(self, access: Access) -> None:
        """To the first address, which must be of IPv4."""
        zmq, dealer = self._zmq, self._dealer
        for option, value in (
            (_LINGER, bytes(ctypes.c_int(0))),
            (_RCVTIMEO, bytes(ctypes.c_int(_LOOK_INTERVAL_MS))),
            (_SERVER_KEY, access.server_public.encode()),
            (_PUBLIC_KEY, access.client_public.encode()),
            (_SECRET_KEY, access.client_secret.encode()),
        ):
            _check(zmq.zmq_setsockopt(dealer, option, value, ctypes.c_size_t(len(value))))
        _check(zmq.zmq_socket_monitor(dealer, _MONITOR, _CONNECT_RETRIED | _DISCONNECTED))
        _check(zmq.zmq_connect(self._monitor, _MONITOR))
        _check(zmq.zmq_connect(dealer, f"tcp://{access.addresses[0]}:{access.port}".encode()))

    def send(self, data: bytes) -> None:
        _check(self._zmq.zmq_send(self._dealer, data, ctypes.c_size_t(len(data)), _DONTWAIT))

    def receive(self) -> bytes | None:
        """None if nothing comes within a moment. A connection that has broken is a failure."""
        frame = self._next(self._dealer, 0)
        if frame is None and self._next(self._monitor, _DONTWAIT) is not None:
            raise ConnectionError
        return frame

    def close(self) -> None:
        """Ending the context too frees its threads, for a user who may have few."""
        zmq = self._zmq
        zmq.zmq_socket_monitor(self._dealer, None, 0)
        zmq.zmq_close(self._monitor)
        zmq.zmq_close(self._dealer)
        zmq.zmq_ctx_term(self._context)

    def _next(self, socket: ctypes.c_void_p, flags: int) -> bytes | None:
        zmq, message = self._zmq, _Message()
        zmq.zmq_msg_init(message)
        try:
            size = zmq.zmq_msg_recv(message, socket, flags)
            return None if size < 0 else ctypes.string_at(zmq.zmq_msg_data(message), size)
        finally:
            zmq.zmq_msg_close(message)


def _library() -> ctypes.CDLL:
    """pyzmq's compiled module, through which the library's functions are found."""
    package = PathFinder.find_spec("zmq")
    folders = (package and package.submodule_search_locations) or ()
    module = PathFinder.find_spec("_zmq", [f"{each}/backend/cython" for each in folders])
    if module is None or module.origin is None:  # as before pyzmq 26
        raise FileNotFoundError
    library = ctypes.CDLL(module.origin)
    for name in ("zmq_ctx_new", "zmq_socket", "zmq_msg_data"):
        getattr(library, name).restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError
