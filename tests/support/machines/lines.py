"""Loopback servers for the tests of tunnels: a line that can be slow or dead, and an echo."""

import contextlib
import socket
import socketserver
import threading
import time
from pathlib import Path


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), lambda connection, *_: self._quietly(connection))
        self.port = self.server_address[1]

    def _quietly(self, connection):
        with contextlib.suppress(OSError):
            self.serve(connection)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Echo(_Server):
    """Sends back what it gets, or else only how many bytes that was."""

    def __init__(self, answers_at_the_end=False):
        super().__init__()
        self._answers_at_the_end = answers_at_the_end

    def serve(self, connection):
        count = 0
        while data := connection.recv(1 << 16):
            count += len(data)
            if not self._answers_at_the_end:
                connection.sendall(data)
        connection.sendall(str(count).encode())

    @staticmethod
    def send(port, count):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(bytes(count))
            connection.shutdown(socket.SHUT_WR)
            return int(connection.recv(100))


def echoes(target, data=b"ping"):
    """Says whether an `Echo` answers on an open connection, or on a port."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        if isinstance(target, int):
            target = stack.enter_context(socket.create_connection(("127.0.0.1", target)))
        target.sendall(data)
        return target.recv(len(data), socket.MSG_WAITALL) == data
    return False


class Line(_Server):
    """Leads to a port. Only the way there can be slow, as with a home's uplink."""

    def __init__(self, far_port):
        super().__init__()
        self._far_port, self.connections = far_port, []
        self.bytes_a_second, self.is_silent, self.is_closed = None, False, False

    def serve(self, near):
        if self.is_closed:
            return
        with socket.create_connection(("127.0.0.1", self._far_port)) as far:
            self.connections.append(near)
            threading.Thread(target=self._carry, args=(far, near, False), daemon=True).start()
            self._carry(near, far, True)

    def _carry(self, source, target, is_uplink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 14):
                if is_uplink and self.bytes_a_second:
                    time.sleep(len(data) / self.bytes_a_second)
                if not self.is_silent:
                    target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def processes_with(word):
    """Returns the command lines of the running processes that have `word` in theirs."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found.append(path.read_text(errors="replace"))
    return [line for line in found if word in line]
