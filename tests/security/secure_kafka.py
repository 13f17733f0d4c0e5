"""One broker with a listener for each way in. Its plain listener is the administrator's."""

import re

from confluent_kafka import admin

from tests.security.support import PASSWORD
from tests.servers import LocalKafka, free_port, wait_for

_MODULES = "org.apache.kafka.common.security"
_IN_PROPERTIES = PASSWORD.encode("ascii", "backslashreplace").decode().replace("\\x", "\\u00")
_PLAIN = f'{_MODULES}.plain.PlainLoginModule required user_orts="{_IN_PROPERTIES}";'
_SCRAM = f"{_MODULES}.scram.ScramLoginModule required;"
_OAUTH = f'{_MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";'


class SecureKafka(LocalKafka):
    def __init__(self, folder, certificates):
        protocols = {name: name for name in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")} | {"ASTRAY": "PLAINTEXT"}
        ports = {name: free_port() for name in protocols}
        protocols |= {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
        config = {
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "broker.session.timeout.ms": 120_000,
            "num.network.threads": 1,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": certificates.server,
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": certificates.ca,
            "listener.name.ssl.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": _PLAIN,
            "listener.name.sasl_ssl.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": _PLAIN,
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": _SCRAM,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": _SCRAM,
            "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": _OAUTH,
            # The broker hangs up when a token expires.
            "listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms": 3_600_000,
        }
        super().__init__(folder, config, listeners=ports)
        self.at = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        # This listener sends its clients on to a port where nothing listens.
        self.nowhere = f"127.0.0.1:{free_port()}"
        advertised = self.config["advertised.listeners"]
        self.config["advertised.listeners"] = advertised.replace(self.at["ASTRAY"], self.nowhere)

    def start(self):
        super().start()
        self.admin = admin.AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
            user = admin.UserScramCredentialUpsertion(
                "orts", admin.ScramCredentialInfo(mechanism, 4096), PASSWORD.encode()
            )
            _done(self.admin.alter_user_scram_credentials([user]))

    def allow(self, name, acls):
        """Each ACL is a kind of resource, what follows the deployment's name, and an operation."""
        bindings = [
            admin.AclBinding(
                kind,
                f"{name}.{suffix}",
                "literal",
                "User:orts",
                "*",
                re.sub("(?<=.)(?=[A-Z])", "_", operation),
                "allow",
            )
            for kind, suffix, operation in acls
        ]
        _done(self.admin.create_acls(bindings))
        everything = admin.AclBindingFilter("any", None, "any", None, None, "any", "any")
        wait_for(lambda: set(bindings) <= set(self.admin.describe_acls(everything).result(60)))

    def create(self, topics):
        """`topics` gives each one's partitions and configuration."""
        _done(self.admin.create_topics([admin.NewTopic(t, n, 1, config=c) for t, (n, c) in topics.items()]))
        wait_for(lambda: topics.keys() <= self.admin.list_topics(timeout=60).topics.keys())

    def configuration(self, topic):
        [entries] = _done(self.admin.describe_configs([admin.ConfigResource("topic", topic)]))
        return {name: entry.value for name, entry in entries.items()}


def _done(futures):
    return [future.result(60) for future in futures.values()]
