"""A real image registry on loopback, behind a token service of the tests' own."""

import base64
import contextlib
import datetime
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.sshd import free_port, listening
from tests.support.tools import tool

LOGIN = base64.b64encode(b"team:correct-horse").decode()
OCI = "application/vnd.oci.image"


class Registry:
    """Anyone may pull `public`, and only LOGIN `private`."""

    def __init__(self):
        self.port = free_port()
        self.host = f"127.0.0.1:{self.port}"
        self._key = rsa.generate_private_key(65537, 2048)
        name, now = (
            x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")]),
            datetime.datetime.now(datetime.timezone.utc),
        )
        day = datetime.timedelta(days=1)
        self.certificate = x509.CertificateBuilder(name, name, self._key.public_key(), 1, now - day, now + day).sign(
            self._key, hashes.SHA256()
        )

    def token(self, *names):
        access = [{"type": "repository", "name": name, "actions": ["pull", "push"]} for name in names]
        claims = {"iss": "tests", "aud": "registry", "exp": int(time.time()) + 600, "access": access}
        chain = [base64.b64encode(self.certificate.public_bytes(serialization.Encoding.DER)).decode()]
        return jwt.encode(claims, self._key, "RS256", {"x5c": chain})

    def push(self, name, tag="main", nest=None, **environments):
        """An index with an image for each architecture. `nest(index, images)` gives its entries, if not those."""
        session, url = requests.Session(), f"http://{self.host}/v2/{name}"
        session.headers["Authorization"] = f"Bearer {self.token(name)}"

        def put(kind, document, tag=None):
            data = json.dumps(document).encode()
            digest, media = f"sha256:{hashlib.sha256(data).hexdigest()}", f"{OCI}.{kind}.v1+json"
            place = f"{url}/manifests/{tag or digest}"
            if kind == "config":
                place = session.post(f"{url}/blobs/uploads/").headers["Location"] + f"&digest={digest}"
            session.put(place, data, headers={"Content-Type": media}).raise_for_status()
            return {"mediaType": media, "digest": digest, "size": len(data)}

        images = [
            put(
                "manifest",
                {
                    "schemaVersion": 2,
                    "mediaType": f"{OCI}.manifest.v1+json",
                    "config": put("config", {"config": {"Env": env}}),
                    "layers": [],
                },
            )
            | {"platform": {"os": "linux", "architecture": architecture}}
            for architecture, env in environments.items()
        ]

        def index(entries, tag=None):
            return put("index", {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": entries}, tag)

        index(nest(index, images) if nest else images, tag)
        return f"{self.host}/{name}:{tag}"


@contextlib.contextmanager
def running_registry(folder):
    registry = Registry()

    class Tokens(BaseHTTPRequestHandler):
        def do_GET(self):
            names = ["public", "private"] if self.headers["Authorization"] == f"Basic {LOGIN}" else ["public"]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": registry.token(*names)}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Tokens) as tokens:
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        (folder / "cert.pem").write_bytes(registry.certificate.public_bytes(serialization.Encoding.PEM))
        auth = {
            "realm": f"http://127.0.0.1:{tokens.server_port}/",
            "service": "registry",
            "issuer": "tests",
            "rootcertbundle": str(folder / "cert.pem"),
        }
        config = {"version": 0.1, "storage": {"inmemory": {}}, "http": {"addr": registry.host}, "auth": {"token": auth}}
        (folder / "config.yml").write_text(json.dumps(config))
        with listening([tool("docker-registry"), "serve", folder / "config.yml"], registry.port):
            yield registry
        tokens.shutdown()
