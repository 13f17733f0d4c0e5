"""One Kafka and one Redis for a whole run, however many processes share its tests."""

import json
import socket
import threading
from contextlib import ExitStack
from socketserver import BaseRequestHandler, TCPServer

from orts_worker.cli.embedded import LOOPBACK
from tests.servers.choice import Servers, best_servers


class Host(TCPServer):
    """Lives in pytest's first process. Starts the servers at the first call, and gives their addresses."""

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Answer)
        self.port = self.server_address[1]
        self.servers = None
        self._error = None
        self._running = ExitStack()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def answer(self):
        if not (self.servers or self._error):
            try:
                self.servers = self._running.enter_context(best_servers())
            except Exception as error:
                self._error = f"{type(error).__name__}: {error}"
        return {"servers": self.servers, "error": self._error}

    def close(self):
        with self, self._running:
            self.shutdown()


class _Answer(BaseRequestHandler):
    def handle(self):
        self.request.sendall(json.dumps(self.server.answer()).encode())


def ask_host(port):
    with socket.create_connection((LOOPBACK, port)) as connection, connection.makefile() as reply:
        answer = json.load(reply)
    if answer["error"]:
        raise RuntimeError(f"the servers did not start. {answer['error']}")
    return Servers(*answer["servers"])
