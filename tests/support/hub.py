"""The Hugging Face hub's file and tree endpoints, over local folders."""

import hashlib
import json
import math
import re
import threading
from urllib.parse import quote, unquote, urlsplit

from werkzeug.utils import redirect, send_from_directory
from werkzeug.wrappers import Response

PAGE_SIZE = 2
_ROUTE = re.compile(r"/(?:api/)?(.+?)/(resolve|tree)/([^/]+)/?(.*)")


class FakeHub:
    """As on the real one, a dataset's file is a redirect to another server."""

    def __init__(self, root, serve):
        self.root, self.token, self.tokens_at_cdn = root, None, set()
        self.signature = "first"  # of the addresses that it gives out; changing it makes the earlier ones expire
        self.largest_reply = math.inf  # in bytes, from the other server
        self.gated = False
        self.n_counted = 0  # the requests for files, which the real hub limits
        self.quota = math.inf  # of those; the test starts a new window by resetting `n_counted`
        self._lock = threading.Lock()
        self.proxy, self.cdn = serve(self._respond), serve(self._download)

    def folder(self, repo, revision="main"):
        """Makes and returns the folder of one revision of `owner/model` or `datasets/owner/name`."""
        (folder := self.root / repo / quote(revision, safe="")).mkdir(parents=True, exist_ok=True)
        return folder

    def _download(self, request):
        self.tokens_at_cdn.add(request.headers.get("Authorization"))
        if request.args.get("signature") != self.signature:
            return Response(status=403)
        reply = send_from_directory(self.root, request.path[1:], request.environ)
        return Response(status=400) if reply.content_length > self.largest_reply else reply

    def _respond(self, request):
        repo, action, revision, path = _ROUTE.fullmatch(urlsplit(request.environ["RAW_URI"]).path).groups()
        folder, commit = self.root / repo / revision, {"X-Repo-Commit": hashlib.sha1(revision.encode()).hexdigest()}
        file = folder / unquote(path)
        with self._lock:
            self.n_counted += action == "resolve"
            if self.n_counted > self.quota:
                return Response(status=429, headers={"RateLimit": '"resolvers";r=0;t=240'})
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return Response(status=401, headers={"X-Error-Code": "GatedRepo"} if self.gated else {})
        if not folder.exists():
            code = "RevisionNotFound" if folder.parent.exists() else "RepoNotFound"
            return Response(status=404, headers={"X-Error-Code": code})
        if not (file.is_dir() if action == "tree" else file.is_file()):
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"} | commit)
        if action == "tree":
            return self._tree(folder, sorted(file.iterdir()), request)
        if repo.startswith("datasets/"):
            return redirect(f"{self.cdn.url}/{quote(str(file.relative_to(self.root)))}?signature={self.signature}")
        data = file.read_bytes()
        return Response(data, headers={"ETag": f'"{hashlib.sha1(data).hexdigest()}"'} | commit)

    def _tree(self, folder, entries, request):
        stop = request.args.get("cursor", 0, int) + PAGE_SIZE
        page = [
            {"type": "directory" if entry.is_dir() else "file", "path": str(entry.relative_to(folder))}
            for entry in entries[stop - PAGE_SIZE : stop]
        ]
        more = {"Link": f'<{request.base_url}?cursor={stop}>; rel="next"'} if entries[stop:] else {}
        return Response(json.dumps(page), mimetype="application/json", headers=more)
