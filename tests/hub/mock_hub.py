"""As much of the Hub's HTTP interface as publishing and downloading need, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.requests = {}, {}, []

    def commit(self, repo):
        return hashlib.sha1(repr(sorted(self.files[repo].items())).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        found = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/(org/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        repo, action, name = found.groups() if found else (None,) * 3
        if repo not in hub.files:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        files, commit = hub.files[repo], hub.commit(repo)
        digests = {own: hashlib.sha1(content).hexdigest() for own, content in files.items()}
        if action in (None, "revision"):
            siblings = [{"rfilename": own} for own in files]
            return self.reply({"id": repo, "sha": commit, "private": hub.private[repo], "siblings": siblings})
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files])
        if name in files:
            return self.reply(files[name], ETag=f'"{digests[name]}"', X_Repo_Commit=commit)
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        hub, path, body = self.server, urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        hub.requests.append(path)
        repo = "/".join(path.split("/")[3:5])
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            hub.files.setdefault(repo, {})
            hub.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{'datasets/' * (asked.get('type') == 'dataset')}{repo}"})
        if "/preupload/" in path:
            modes = [
                {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in json.loads(body)["files"]
            ]
            return self.reply({"files": modes})
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[repo][line["value"]["path"]]
            return self.reply(
                {"commitUrl": f"{hub.url}/{repo}/commit/{hub.commit(repo)}", "commitOid": hub.commit(repo)}
            )
        return self.reply({})
