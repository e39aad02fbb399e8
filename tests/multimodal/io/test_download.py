"""Every name here resolves to loopback, through a fake resolver, and every connection goes to the test's own server."""

import contextlib
import datetime
import http.client
import os
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from treadle_multimodal import MediaPolicy, fetch
from treadle_multimodal.io import download
from treadle_types.errors import MediaError
from treadle_types.media import UntrustedSource

NAMED = MediaPolicy(files=False, private_hosts=["Media.test"])
PUBLIC_ONLY = MediaPolicy(files=False, private_hosts=False)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"], self.path))
        action, _, argument = self.path[1:].partition("?")
        with contextlib.suppress(OSError):
            self.answer(action, unquote(argument))

    def do_CONNECT(self):
        """As a proxy, whose tunnel ends at this same server."""
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        with self.server.tls.wrap_socket(self.connection.dup(), server_side=True) as tunnel:
            Handler(tunnel, self.client_address, self.server)

    def answer(self, action, argument):
        if action == "slow-header":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
        else:
            self.send_response({"to": 302, "loop": 302, "missing": 404}.get(action, 200))
            if action in ("to", "loop"):
                self.send_header("Location", argument or "/loop")
            if action == "promise":
                self.send_header("Content-Length", argument)
            self.end_headers()
        self.wfile.write(b"hello")
        while action in ("endless", "slow-body", "slow-header") and not self.server.done.wait(0.02):
            self.wfile.write(b"x" * (1 << 20 if action == "endless" else 1))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.resolved, server.done = [], [], threading.Event()
        server.url = f"http://media.test:{server.server_port}"

        def resolve(host, port):
            assert port == server.server_port
            server.resolved.append(host)
            return ["127.0.0.1"]

        monkeypatch.setattr(download, "resolve", resolve)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.done.set()
        server.shutdown()


def test_a_url_is_fetched_by_name_from_the_address_that_was_checked(server):
    assert fetch(f"{server.url}/to?/reçu 1.txt", NAMED).data == b"hello"
    assert server.asked[-1][0] == f"media.test:{server.server_port}"
    assert server.resolved == ["media.test"] * 2  # once for each connection


def test_the_default_policy_allows_a_private_address(server):
    assert fetch(server.url).data == b"hello"


def test_a_private_address_is_refused_before_any_connection(server):
    with pytest.raises(MediaError, match=r"media\.test is not a public address"):
        fetch(server.url, PUBLIC_ONLY)
    assert not server.asked


def test_the_check_needs_no_private_hook_of_the_standard_library(server, monkeypatch):
    def connect(self):
        self.sock = socket.create_connection((self.host, self.port))

    monkeypatch.setattr(http.client.HTTPConnection, "connect", connect)
    for scheme in ("http", "https"):
        with pytest.raises(MediaError, match="not a public address"):
            fetch(f"{scheme}://127.0.0.1:{server.server_port}/", PUBLIC_ONLY)
    assert not server.asked


def test_an_untrusted_url_is_checked_at_each_redirect_and_uses_no_proxy(server, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(download, "is_public", lambda address: next(verdicts))
    monkeypatch.setenv("http_proxy", f"http://proxy.test:{server.server_port}")
    with pytest.raises(MediaError, match=r"inner\.test is not a public address.*private_hosts"):
        fetch(UntrustedSource(f"{server.url}/to?http://inner.test:{server.server_port}/"))
    assert server.resolved == ["media.test", "inner.test"] and len(server.asked) == 1


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, with a certificate for media.test that clients trust."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=media.test")
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("media.test")]), False).sign(
        key, None
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "certificate.pem").write_bytes(secret + certificate.public_bytes(pem))
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_a_certificate_is_checked_against_the_name(server, tls):
    server.get_request = lambda: (tls.wrap_socket(server.socket.accept()[0], server_side=True), None)
    assert fetch(f"https://media.test:{server.server_port}/", NAMED).data == b"hello"
    with pytest.raises(MediaError, match="certificate verify failed"):
        fetch(f"https://other.test:{server.server_port}/")


def test_https_through_a_proxy(server, tls, monkeypatch):
    server.tls = tls
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.server_port}")
    assert fetch("https://media.test/a").data == b"hello"
    assert server.asked == [("media.test", "/a")]


def test_one_private_address_among_public_ones_is_refused(server, monkeypatch):
    monkeypatch.setattr(download, "is_public", lambda address: address == "127.0.0.1")
    assert fetch(server.url, PUBLIC_ONLY).data == b"hello"
    monkeypatch.setattr(download, "resolve", lambda host, port: ["127.0.0.1", "::1"])
    with pytest.raises(MediaError, match="not a public address"):
        fetch(server.url, PUBLIC_ONLY)


def test_a_redirect_is_checked_again(server, tmp_path):
    with pytest.raises(MediaError, match=r"inner\.test is not a public address"):
        fetch(f"{server.url}/to?http://inner.test:{server.server_port}/", NAMED)
    assert len(server.asked) == 1
    (path := tmp_path / "private.txt").write_text("private")
    for target in (path.as_uri(), f"ftp://127.0.0.1:{server.server_port}/"):
        with pytest.raises(MediaError, match="cannot fetch"):
            fetch(f"{server.url}/to?{target}", NAMED)


def test_a_narrowed_policy_uses_no_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://proxy.test:{server.server_port}")
    fetch(server.url, NAMED)
    fetch(server.url)
    assert server.resolved == ["media.test", "proxy.test"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing?signature=secret", "answered 404"),
        ("loop", "answered 302"),
        ("promise?99", "closed 94 bytes early"),
        ("promise?99999999999", "larger than the limit"),
        ("endless", "larger than the limit"),
    ],
)
def test_a_bad_answer(server, path, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        fetch(f"{server.url}/{path}", MediaPolicy(max_bytes=1 << 20))
    assert "media.test" in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("path", ["slow-body", "slow-header"])
def test_the_time_limit_covers_a_trickle(server, path):
    with pytest.raises(MediaError, match=r"limit of 0\.3 s"):
        fetch(f"{server.url}/{path}", MediaPolicy(timeout=0.3))


def test_which_addresses_are_public():
    """Only classified; nothing connects to them."""
    private = "127.0.0.1 10.1.2.3 192.168.0.9 169.254.0.9 100.64.0.9 0.0.0.0 224.0.1.9 :: ::1 fe80::9 fd12::9 fec0::9"
    disguised = "::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: ::127.0.0.1"
    assert [address for address in f"{private} {disguised}".split() if download.is_public(address)] == []
    assert all(map(download.is_public, ["11.22.33.44", "2a00::9", "::ffff:11.22.33.44"]))
