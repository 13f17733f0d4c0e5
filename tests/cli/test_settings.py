import dataclasses
import pprint
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from orts_worker.cli.main import app
from orts_worker.cli.options import with_settings
from orts_worker.messages.errors import InvalidInput
from orts_worker.stream.settings import Settings
from tests.security.support import MARK, PASSWORD, Certificates, secret_file

PAGE = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
FLAGS = {p.envvar: p for p in typer.main.get_command(app).commands["run"].params if p.envvar}
SERVE_ONLY = {"ORTS_SERVE_TOKEN", "ORTS_SERVE_TOPIC"}
PLAIN = "--kafka-sasl-mechanism plain --kafka-username u --kafka-password SECRET"
OAUTH = "--kafka-sasl-mechanism oauthbearer --kafka-oauth-client-id c --kafka-oauth-secret SECRET"


def read(*arguments, **variables):
    """The settings that these give. Nothing is connected to."""
    found, probe = [], typer.Typer()

    @probe.command()
    @with_settings
    def run(settings):
        found.append(settings)

    environment = dict.fromkeys(FLAGS) | {name: str(value) for name, value in variables.items()}
    done = CliRunner().invoke(probe, list(map(str, arguments)), env=environment, catch_exceptions=False)
    assert found, done.output
    return found[0]


def test_the_page_has_every_setting_and_its_real_default():
    secret_files = {name for name in FLAGS if name.endswith("_FILE") and name.removesuffix("_FILE") in FLAGS}
    assert set(re.findall(r"ORTS_\w+", PAGE)) | secret_files == FLAGS.keys() | SERVE_ONLY
    assert {
        f"ORTS_{field.name.upper()}" for field in dataclasses.fields(Settings)
    } <= FLAGS.keys() | SERVE_ONLY
    for name, flag in FLAGS.items():
        assert flag.opts == ["--" + name.removeprefix("ORTS_").lower().replace("_", "-")]
    defaults = dict(re.findall(r"(?m)^\| `(ORTS_\w+)` \| `([^`]+)` \| .+ \|$", PAGE))
    # The page says in words that host names are checked.
    defaults |= {f"ORTS_{server}_CHECK_HOSTNAME": "true" for server in ("KAFKA", "REDIS")}
    assert defaults.keys() == {name for name, flag in FLAGS.items() if flag.show_default}
    assert read(**defaults) == Settings()


def test_a_flag_wins_and_an_empty_variable_is_not_set():
    settings = read("--name", "flag", ORTS_NAME="variable", ORTS_SHARDS="", ORTS_REPLICAS=2)
    assert (settings.name, settings.shards, settings.replicas) == ("flag", 8, 2)


@pytest.mark.parametrize("from_files", [False, True])
def test_every_secret_is_read_whole_and_does_not_print(tmp_path, from_files):
    certificate = Certificates(tmp_path).client
    secrets = {name: f" {PASSWORD} " for name in FLAGS if f"{name}_FILE" in FLAGS}
    assert len(secrets) == 8
    secrets |= {"ORTS_REDIS_URL": f"rediss://{MARK}/0", "ORTS_SCHEMA_REGISTRY_URL": f"https://u:{MARK}@r"}
    rest = ["--kafka-cert-file", certificate, "--redis-cert-file", certificate]
    rest += ["--redis-sentinels", "s", "--redis-sentinel-master", "m", "--kafka-sasl-mechanism"]
    for unused, login in [
        ("ORTS_KAFKA_OAUTH_SECRET", "PLAIN --kafka-username u"),
        ("ORTS_KAFKA_PASSWORD", "OAUTHBEARER --kafka-oauth-client-id c --kafka-oauth-url https://idp.test"),
    ]:
        used = {name: text for name, text in secrets.items() if name != unused}
        files = {f"{name}_FILE": secret_file(tmp_path, text) for name, text in used.items()}
        settings = read(*rest, *login.split(), **files if from_files else used)
        for name, text in used.items():
            secret = getattr(settings, name.removeprefix("ORTS_").lower())
            assert secret == text
            assert MARK not in f"{secret} {secret!r} {secret!s} {secret:>40}"
        assert MARK not in pprint.pformat([settings, vars(settings), settings.kafka_options()])
        assert MARK not in CliRunner().invoke(app, ["run", "--help"], env=used).output


@pytest.mark.parametrize(
    ("flags", "protocol"),
    [
        ("", "PLAINTEXT"),
        ("--kafka-ca-file FILE", "SSL"),
        (PLAIN, "SASL_SSL"),
        (f"{OAUTH} --kafka-oauth-url https://idp.test", "SASL_SSL"),
        (f"{PLAIN} --kafka-security-protocol SASL_PLAINTEXT", "SASL_PLAINTEXT"),
    ],
)
def test_security_settings_turn_tls_on(flags, protocol):
    assert read(*(__file__ if word == "FILE" else word for word in flags.split())).kafka_protocol == protocol


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--kafka-password SECRET", "ORTS_KAFKA_PASSWORD needs ORTS_KAFKA_SASL_MECHANISM"),
        ("--kafka-sasl-mechanism PLAIN", "needs ORTS_KAFKA_USERNAME and ORTS_KAFKA_PASSWORD"),
        ("--kafka-sasl-mechanism GSSAPI", "choose one of PLAIN"),
        ("--kafka-security-protocol SASL_SSL", "needs ORTS_KAFKA_SASL_MECHANISM"),
        (f"{PLAIN} --kafka-security-protocol PLAINTEXT", "MECHANISM does not go with"),
        (f"{PLAIN} --kafka-security-protocol SSL", "MECHANISM does not go with"),
        (f"{PLAIN} --kafka-oauth-scope s", "SCOPE does not go with"),
        (f"{PLAIN} --kafka-password-file FILE", "not both"),
        (OAUTH, "needs ORTS_KAFKA_OAUTH_URL"),
        (f"{OAUTH} --kafka-oauth-token-file FILE", "does not go with ORTS_KAFKA_OAUTH_TOKEN_FILE"),
        (f"{OAUTH} --kafka-oauth-url http://idp.test", "http is for localhost only"),
        (f"{OAUTH} --kafka-oauth-url https://c:SECRET@idp.test", "without credentials"),
        (f"{OAUTH} --kafka-oauth-extensions auth=x", "name=value"),
        ("--kafka-security-protocol PLAINTEXT --kafka-ca-file FILE", "CA_FILE does not go with"),
        ("--kafka-key-file FILE", "needs ORTS_KAFKA_CERT_FILE"),
        ("--kafka-check-hostname false", "needs ORTS_KAFKA_CA_FILE"),
        ("--kafka-ca-file FILE", "holds no PEM certificate"),
        ("--kafka-cert-file FILE", "must be PEM"),
        ("--kafka-password-file SECRET", "cannot read the file"),
        ("--kafka-brokers u:SECRET@kafka:9092", "host:port"),
        ("--kafka-brokers kafka:99999", "host:port"),
        ("--kafka-brokers kafka..test:9092", "host:port"),
        ("--redis-url redis://:SECRET/more@redis.test", "percent-encoded"),
        ("--redis-url redis://:1/SECRET@redis.test", "percent-encoded"),
        ("--redis-url redis://:SECRET@[redis.test", "percent-encoded"),
        ("--redis-url rediss://redis.test?ssl_cert_reqs=none", "no options"),
        ("--redis-url redis.test:6379", "like redis://"),
        ("--redis-ca-file FILE", "TLS is rediss://"),
        ("--redis-url redis://:SECRET@redis.test --redis-password SECRET", "a password in the Redis URL"),
        ("--redis-username u", "needs ORTS_REDIS_PASSWORD"),
        ("--redis-sentinels s:1", "needs ORTS_REDIS_SENTINEL_MASTER"),
        ("--redis-sentinel-password SECRET", "needs ORTS_REDIS_SENTINELS"),
        ("--kafka-sasl-mechanism aws_msk_iam", "needs ORTS_KAFKA_AWS_REGION"),
        (f"{PLAIN} --kafka-aws-region eu-west-1", "REGION does not go with"),
        ("--replicas 0", "from 1 to"),
        ("--shards 1025", "ORTS_SHARDS.*from 1 to 1024"),
        ("--idle 0s", "ORTS_IDLE.*longer than 0s"),
        ("--http 9464", "host:port"),
        ("--redis-sentinels ,", "host:port"),
    ],
)
def test_settings_that_cannot_work_are_refused(flags, words, tmp_path):
    file = secret_file(tmp_path, MARK)
    with pytest.raises(InvalidInput, match=words) as refusal:
        read(
            *(file if word == "FILE" else word for word in flags.replace("SECRET", MARK).split())
        ).kafka_options()
    assert MARK not in str(refusal.value)


def test_an_encrypted_key_is_refused_without_its_password(tmp_path):
    made = Certificates(tmp_path)
    with pytest.raises(InvalidInput, match="ORTS_KAFKA_KEY_PASSWORD"):
        read("--kafka-cert-file", made.client_alone, "--kafka-key-file", made.locked_key).kafka_options()


def test_the_command_line_loads_no_client_library():
    program = "import sys, orts_worker.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not {"aiokafka", "redis", "ssl", "numpy", "asyncio"} & set(loaded.stdout.split())
