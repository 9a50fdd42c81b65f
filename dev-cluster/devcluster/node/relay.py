"""Lets pods in namespaces reach one server outside them."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, listener: socket.socket, target: tuple[str, int]) -> None:
        self._listener, self._target = listener, target
        self._connections: set[socket.socket] = set()
        self.address = "{}:{}".format(*listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for connection in [self._listener, *self._connections.copy()]:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        self._connections.add(client)
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            replies = threading.Thread(target=_copy, args=[server, client], daemon=True)
            replies.start()
            _copy(client, server)
            replies.join()
        self._connections.discard(client)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
