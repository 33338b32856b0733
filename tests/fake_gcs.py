"""A Google Cloud Storage server on loopback, with the part of the JSON API that gcsfs and TensorStore use."""

import base64
import hashlib
import http.server
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "test-bucket"
FORBIDDEN_BUCKET = "forbidden-bucket"
_ROUTE = re.compile(r"(?P<upload>/upload)?(/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o/?(?P<name>.*))?")
_TIMESTAMP = "2026-01-01T00:00:00.000Z"


@dataclass(frozen=True)
class StoredObject:
    name: str
    content: bytes
    generation: int

    def describe(self):
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": self.name,
            "size": str(len(self.content)),
            "generation": str(self.generation),
            "md5Hash": base64.b64encode(hashlib.md5(self.content).digest()).decode(),
            "timeCreated": _TIMESTAMP,
            "updated": _TIMESTAMP,
        }


@dataclass
class Response:
    status: int
    body: bytes | dict = b""
    headers: dict = field(default_factory=dict)


def create_error(status, message):
    return Response(status, {"error": {"code": status, "message": message}})


class FakeGcsServer(http.server.ThreadingHTTPServer):
    """Holds the objects of `BUCKET` in memory, and records the requests that it does not implement."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.unsupported_requests = {}, []
        self.lock = threading.Lock()
        self._uploads, self._generations = {}, itertools.count(1)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        """Ignores a client that closes its connection early, as gcsfs does with a cancelled request."""

    def create_environment(self):
        """Returns variables that direct every Google client to this server, with no lookup of credentials."""
        address = self.url.removeprefix("http://")
        return {
            "no_proxy": "127.0.0.1",
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it would use gRPC
            "GCSFS_NO_TELEMETRY": "1",  # it would query the metadata server
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "unused",
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,  # ArrayRecord
            # With a missing file, google-auth fails before it looks anywhere else, and Orbax assumes a flat bucket.
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent/credentials.json",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_IP": address,
        }

    def respond(self, method, url, headers, body):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        route = _ROUTE.fullmatch(path)
        if route and route["bucket"] == FORBIDDEN_BUCKET:
            return create_error(403, "The caller does not have storage.objects.get access.")
        if route and route["bucket"] != BUCKET:
            return create_error(404, "The specified bucket does not exist.")
        if route and route["upload"]:
            return self._upload(query, headers, body)
        if route and method == "GET" and not route["name"]:
            return self._list_objects(query) if route["objects"] else Response(200, {"name": BUCKET})
        if route and route["name"]:
            return self._access_object(method, route["name"], query, headers)
        self.unsupported_requests.append(f"{method} {url}")
        return create_error(400, "Not implemented.")

    def _list_objects(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        items, prefixes = [], set()
        for name in sorted(self.objects):
            if not (name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\x7f")):
                continue
            if delimiter and delimiter in name[len(prefix) :]:
                prefixes.add(name[: name.index(delimiter, len(prefix)) + 1])
            else:
                items.append(self.objects[name].describe())
        return Response(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)})

    def _access_object(self, method, quoted_name, query, headers):
        quoted_name, _, quoted_target = quoted_name.partition(f"/rewriteTo/b/{BUCKET}/o/")
        quoted_name, is_move, quoted_move_target = quoted_name.partition("/moveTo/o/")
        stored = self.objects.get(unquote(quoted_name))
        if stored is None:
            return create_error(404, "No such object.")
        if not self._meets_precondition(stored.name, query):
            return create_error(412, "Precondition failed.")
        if query.get("ifGenerationNotMatch") == str(stored.generation):
            return Response(304)
        if method == "DELETE" or is_move:
            del self.objects[stored.name]
            return self._store(unquote(quoted_move_target), stored.content, {}) if is_move else Response(204)
        if quoted_target:
            return Response(
                200, {"done": True, "resource": self._store(unquote(quoted_target), stored.content, {}).body}
            )
        if query.get("alt") != "media":
            return Response(200, stored.describe())
        return _create_download_response(stored, headers.get("Range"))

    def _upload(self, query, headers, body):
        if "upload_id" in query:
            name, content, preconditions = self._uploads[query["upload_id"]]
            content += body
            if headers.get("Content-Range", "").endswith("/*"):
                return Response(308, headers={"Range": f"bytes=0-{len(content) - 1}"})
            return self._store(name, bytes(content), preconditions)
        if query["uploadType"] == "resumable":
            upload_id = str(len(self._uploads))
            self._uploads[upload_id] = query.get("name") or json.loads(body)["name"], bytearray(), query
            return Response(
                200, headers={"Location": f"{self.url}/upload/storage/v1/b/{BUCKET}/o?upload_id={upload_id}"}
            )
        if query["uploadType"] == "multipart":
            boundary = body.partition(b"\n")[0]
            metadata, content = (part.partition(b"\n\n")[2] for part in body.split(b"\n" + boundary)[:2])
            return self._store(json.loads(metadata)["name"], content, query)
        return self._store(query["name"], body, query)

    def _store(self, name, content, query):
        if not self._meets_precondition(name, query):
            return create_error(412, "Precondition failed.")
        self.objects[name] = StoredObject(name, content, next(self._generations))
        return Response(200, self.objects[name].describe())

    def _meets_precondition(self, name, query):
        generation = str(self.objects[name].generation if name in self.objects else 0)
        return query.get("ifGenerationMatch", generation) == generation


def _create_download_response(stored, byte_range):
    size, headers = len(stored.content), {"x-goog-generation": stored.generation}
    if byte_range is None:
        return Response(200, stored.content, headers)
    first, last = byte_range.removeprefix("bytes=").split("-")
    start, end = (int(first), min(int(last or size) + 1, size)) if first else (max(0, size - int(last)), size)
    if start >= size:
        return create_error(416, "The requested range is not satisfiable.")
    return Response(206, stored.content[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"})


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            response = self.server.respond(self.command, self.path, self.headers, body)
        is_json = isinstance(response.body, dict)
        content = json.dumps(response.body).encode() if is_json else response.body
        content_type = "application/json" if is_json else "application/octet-stream"
        self.send_response(response.status)
        for name, value in (response.headers | {"Content-Length": len(content), "Content-Type": content_type}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *args):
        pass
