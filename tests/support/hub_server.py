"""A model hub on a free loopback port, with the routes that `huggingface_hub` uses to download and to upload."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants, hf_api

from support.local_server import POLL_INTERVAL_SECONDS

REPOSITORY = r"(?P<repository>[^/]+/[^/]+)"
REVISION = r"(?P<revision>[^/]+)"
ROUTES = {
    rf"/api/models/{REPOSITORY}(/revision/{REVISION})?": "get_info",
    rf"/api/models/{REPOSITORY}/tree/{REVISION}(/(?P<directory>.+))?": "list_tree",
    rf"/api/models/{REPOSITORY}/preupload/{REVISION}": "select_upload_modes",
    rf"/api/models/{REPOSITORY}/commit/{REVISION}": "apply_commit",
    "/api/repos/create": "create_repository",
    "/api/validate-yaml": "validate_card",
    rf"/{REPOSITORY}\.git/info/lfs/objects/batch": "request_lfs_objects",
    r"/lfs/(?P<digest>\w+)": "store_lfs_object",
    rf"/{REPOSITORY}/resolve/{REVISION}/(?P<name>.+)": "download_file",
}


class NotFoundError(Exception):
    """Its argument is the value of the X-Error-Code header."""


def compute_blob_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class Hub:
    """The state of the server. A route's method returns a JSON value, or a status, headers and a body in bytes.

    Attributes:
        url: The endpoint.
        commits: By repository and then by commit hash, oldest first: the contents of each file by name.
        visibility: By repository, the visibility that it was created with.
        requests: The method, path and headers of each request.
        max_download_bytes: The connection is closed after this many bytes of a file. None sends all.
    """

    def __init__(self):
        self.url = None
        self.commits = {}
        self.visibility = {}
        self.requests = []
        self.max_download_bytes = None
        self._lfs_objects = {}

    def add_commit(self, repository, files):
        """Make `files`, bytes by name, the contents of the main branch, and return the commit hash."""
        commits = self.commits.setdefault(repository, {})
        commit = hashlib.sha1(f"{repository} {len(commits)}".encode()).hexdigest()
        commits[commit] = files
        return commit

    def add_directory(self, repository, directory):
        """Commit the files in `directory` to `repository`, and return the commit hash."""
        paths = [path for path in directory.rglob("*") if path.is_file()]
        return self.add_commit(repository, {str(path.relative_to(directory)): path.read_bytes() for path in paths})

    def get_commit(self, repository, revision=None):
        """Return the hash and the files of `revision`, by default the main branch."""
        if repository not in self.commits:
            raise NotFoundError("RepoNotFound")
        commits = self.commits[repository]
        commit = list(commits)[-1] if revision in (None, "main") else revision
        if commit not in commits:
            raise NotFoundError("RevisionNotFound")
        return commit, commits[commit]

    def get_info(self, request, repository, revision):
        commit, files = self.get_commit(repository, revision)
        return {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}

    def list_tree(self, request, repository, revision, directory):
        prefix = f"{directory}/" if directory else ""
        is_recursive = parse_qs(urlsplit(request.path).query.lower()).get("recursive") == ["true"]
        entries = {}
        for name, data in self.get_commit(repository, revision)[1].items():
            if not name.startswith(prefix):
                continue
            child = prefix + name.removeprefix(prefix).partition("/")[0]
            if child != name:
                entries[child] = {"type": "directory", "path": child, "oid": compute_blob_id(b"")}
            if child == name or is_recursive:
                entries[name] = {"type": "file", "path": name, "size": len(data), "oid": compute_blob_id(data)}
        if directory and not entries:
            raise NotFoundError("EntryNotFound")
        return list(entries.values())

    def download_file(self, request, repository, revision, name):
        commit, files = self.get_commit(repository, revision)
        if name not in files:
            raise NotFoundError("EntryNotFound")
        data = files[name]
        status = 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{compute_blob_id(data)}"'}
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            start = int(match[1])
            stop = min(int(match[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status = 206
            data = data[start:stop]
        return status, headers | {"Content-Length": len(data)}, data[: self.max_download_bytes]

    def create_repository(self, request):
        settings = json.loads(request.body)
        repository = f"{settings['organization']}/{settings['name']}"
        response = {"url": f"{self.url}/{repository}"}
        if repository in self.commits:
            return 409, {}, json.dumps(response).encode()
        self.visibility[repository] = settings.get("visibility", "private" if settings.get("private") else "public")
        self.add_commit(repository, {".gitattributes": b"*.safetensors filter=lfs\n"})
        return response

    def validate_card(self, request):
        return {}

    def select_upload_modes(self, request, repository, revision):
        names = [file["path"] for file in json.loads(request.body)["files"]]
        modes = {name: "lfs" if name.endswith((".safetensors", ".gz", ".dat")) else "regular" for name in names}
        return {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}

    def request_lfs_objects(self, request, repository):
        objects = json.loads(request.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self._lfs_objects:
                entry["actions"] = {"upload": {"href": f"{self.url}/lfs/{entry['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store_lfs_object(self, request, digest):
        if hashlib.sha256(request.body).hexdigest() != digest:
            return 400, {}, b"{}"
        self._lfs_objects[digest] = request.body
        return {}

    def apply_commit(self, request, repository, revision):
        parent, files = self.get_commit(repository, revision)
        files = dict(files)
        for operation in map(json.loads, request.body.splitlines()):
            value = operation["value"]
            match operation["key"]:
                case "header" if value.get("parentCommit", parent) != parent:
                    return 412, {}, b"{}"
                case "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    files[value["path"]] = self._lfs_objects[value["oid"]]
                case "deletedFile":
                    del files[value["path"]]
        commit = self.add_commit(repository, files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{repository}/commit/{commit}"}

    def handle_request(self, request):
        """Return the status, headers and body for `request`."""
        path = urlsplit(request.path).path
        self.requests.append((request.command, path, request.headers))
        try:
            for pattern, method_name in ROUTES.items():
                if match := re.fullmatch(pattern, path):
                    arguments = {name: value and unquote(value) for name, value in match.groupdict().items()}
                    result = getattr(self, method_name)(request, **arguments)
                    return result if isinstance(result, tuple) else (200, {}, json.dumps(result).encode())
            raise NotFoundError("RouteNotFound")
        except NotFoundError as error:
            return 404, {"X-Error-Code": str(error)}, b"{}"


def _redirect_client(patch, url, hub_home):
    """Point `huggingface_hub` at `url`, in this process and in its children, with a test token and an empty cache."""
    settings = {
        "HF_HOME": str(hub_home),
        "HF_HUB_CACHE": str(hub_home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        patch.setenv(name, str(value))
        patch.setattr(constants, name, value)
    patch.setenv("HF_ENDPOINT", url)
    patch.setenv("HF_TOKEN", "hf_test_token")
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(hf_api.api, "endpoint", url)
    HfFileSystem.clear_instance_cache()


@contextmanager
def serve_hub(hub_home):
    """Yield a `Hub` that is the only endpoint of `huggingface_hub` within the block. `hub_home` is its HF_HOME."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = hub.handle_request(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = handle_request

        def log_message(self, *arguments):
            """Log nothing: `Hub.requests` records each request."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        _redirect_client(patch, hub.url, hub_home)
        threading.Thread(target=server.serve_forever, args=[POLL_INTERVAL_SECONDS], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
