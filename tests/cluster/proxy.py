"""A way to the tests' own PostgreSQL, on loopback, that can be cut."""

import contextlib
import socket
import threading
from collections import deque

READY_FOR_QUERY = b"Z\0\0\0\5"


class Proxy:
    def __init__(self, postgres, url=None):
        self._port, self._listener = postgres.port, socket.create_server(("127.0.0.1", 0))
        self._address = self._listener.getsockname()
        self.url = (url or postgres.url()).replace(f":{postgres.port}/", f":{self._address[1]}/")
        self._is_flowing = threading.Event()
        self._is_refusing = self._has_ended = False
        self._lock = threading.Lock()  # A new connection must not slip past a hang-up.
        self._sockets, self._threads = set(), []
        self.cut = None
        self._on_reply = {}
        self.sent = deque(maxlen=1000)

    def __enter__(self):
        self.heal()
        self._spawn(self._accept)
        return self

    def __exit__(self, *_):
        self._has_ended = True
        self.hang_up()
        socket.create_connection(self._address).close()  # Wakes `accept`.
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def hang_up(self):
        """Close every connection, and each new one."""
        with self._lock:
            self._is_refusing = True
            _shut(*self._sockets)
        self._is_flowing.set()

    def go_silent(self):
        """Pass nothing on, not even a close. As with TCP, it all arrives late after `heal`."""
        self._is_flowing.clear()

    def cut_once(self, words, is_delivered, meanwhile=lambda: None):
        """Drop the connection that next sends `words`: at once, or in place of the answer."""
        self.cut = words, is_delivered, meanwhile

    def heal(self):
        self._is_refusing = False
        self._is_flowing.set()

    def _spawn(self, target, *args):
        thread = threading.Thread(target=target, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _accept(self):
        while not self._has_ended:
            self._spawn(self._relay, self._listener.accept()[0])

    def _relay(self, client):
        with client, socket.socket() as server, contextlib.suppress(OSError):
            server.connect(("127.0.0.1", self._port))
            with self._lock:
                if self._is_refusing:
                    return
                self._sockets |= {client, server}
            replies = self._spawn(self._pump, server, client, self._passes_reply)
            self._pump(client, server, self._passes_request)
            replies.join()
            with self._lock:
                self._sockets -= {client, server}

    def _passes_request(self, client, _server, data):
        self.sent.append(data)
        if self.cut is None or self.cut[0] not in data:
            return True
        (_, is_delivered, meanwhile), self.cut = self.cut, None
        if is_delivered:
            self._on_reply[client] = meanwhile
        return is_delivered

    def _passes_reply(self, _server, client, data):
        if client not in self._on_reply:
            return True
        if data[-6:-1] != READY_FOR_QUERY:  # Only that comes after the commit.
            return True
        self._on_reply.pop(client)()
        return False

    def _pump(self, source, target, passes):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(2**16)) and passes(source, target, data):
                self._is_flowing.wait()
                target.sendall(data)
        self._is_flowing.wait()
        _shut(source, target)


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
