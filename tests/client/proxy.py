"""A loopback proxy in front of one Kafka broker, so that a test can cut one client off."""

import socket
import struct
import threading
from contextlib import suppress


class BrokerProxy:
    def __init__(self, broker):
        host, port = broker.rsplit(":", 1)
        self._broker = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._port = self._listener.getsockname()[1]
        self._sockets = []
        self.address = f"127.0.0.1:{self._port}"
        self.requests = bytearray()
        self.up = True
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, *others):
        self.up = False
        for end in [*others, *self._sockets]:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def close(self):
        self.cut(self._listener)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if not self.up:
                    client.close()
                    continue
                broker = socket.create_connection(self._broker)
                self._sockets += [client, broker]
                for route in (client, broker, self._note), (broker, client, self._advertise_proxy):
                    threading.Thread(target=self._relay, args=route, daemon=True).start()

    def _relay(self, source, target, change):
        with suppress(OSError, struct.error), source.makefile("rb") as stream:
            while True:
                header = stream.read(4)
                target.sendall(header + change(stream.read(*struct.unpack(">I", header))))

    def _note(self, request):
        self.requests += request
        return request

    def _advertise_proxy(self, response):
        # Otherwise the client would learn the broker's own port and go round the proxy.
        host, port = self._broker
        return response.replace(*(host.encode() + struct.pack(">i", each) for each in (port, self._port)))
