"""A mock server for the Hub's model repositories."""

import base64
import hashlib
import json
import re
import secrets

from tests.support.mock_hub import MockHub, serve_file

TOKEN = f"hf_{secrets.token_hex(8)}"


class ModelHub(MockHub):
    """A Hub whose user `me` has write access to the organisation `team`, read access to `club`."""

    def __init__(self):
        super().__init__()
        self.models, self.private, self.role = {}, {}, "write"
        self.commit_count, self.absent_status = 0, 404
        self.large_files = {}

    def route(self, request):
        if request.path.startswith("/large/"):
            self.large_files[request.path.removeprefix("/large/")] = request.body
            return 200, {}, {}
        if file := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", request.path):
            return self.download(request, *file.groups())
        listing_match = re.fullmatch(
            r"/api/models/([^/]+/[^/]+)(/tree/main|/revision/main)?", request.path
        )
        if (
            listing_match
            and listing_match[1] in self.models
            and not self.private.get(listing_match[1])
        ):
            is_tree = listing_match[2] == "/tree/main"
            return self.tree(listing_match[1]) if is_tree else self.describe(listing_match[1], b"")
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {}, {"error": "Invalid credentials"}
        if request.path == "/api/whoami-v2":
            organisations = [
                {"name": "team", "roleInOrg": "write"},
                {"name": "club", "roleInOrg": "read"},
            ]
            auth = {"accessToken": {"role": self.role}}
            return 200, {}, {"name": "me", "orgs": organisations, "auth": auth}
        if request.path == "/api/validate-yaml":
            return 200, {}, {"errors": [], "warnings": []}
        if request.path == "/api/repos/create":
            return self.create(json.loads(request.body))
        if request.path.endswith("/lfs/objects/batch"):
            objects = json.loads(request.body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{self.url}/large/{entry['oid']}"}}
            return 200, {}, {"objects": objects}
        match = re.fullmatch(
            r"/api/models/([^/]+/[^/]+)(?:/(preupload|commit)/main)?", request.path
        )
        if not match or match[1] not in self.models:
            return 404, {"X-Error-Code": "RepoNotFound"}, {"error": "not found"}
        return getattr(self, match[2] or "describe")(match[1], request.body)

    def download(self, request, repo, name):
        files = self.models.get(repo, {})
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if name in files:
            return serve_file(request, files[name], commit)
        headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return self.absent_status, headers if self.absent_status == 404 else {}, {"error": "absent"}

    def create(self, body):
        repo = f"{body['organization']}/{body['name']}"
        status = 409 if repo in self.models else 200
        self.models.setdefault(repo, {})
        self.private.setdefault(repo, body.get("visibility") == "private")
        return status, {}, {"url": f"{self.url}/{repo}"}

    def describe(self, repo, body):
        siblings = [{"rfilename": name} for name in self.models[repo]]
        return 200, {}, {"id": repo, "private": self.private.get(repo, False), "siblings": siblings}

    def tree(self, repo):
        files = self.models[repo].items()
        return 200, {}, [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in files]

    def preupload(self, repo, body):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = {name: "lfs" if name.endswith(".gguf") else "regular" for name in names}
        files = [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]
        return 200, {}, {"files": files}

    def commit(self, repo, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                self.models[repo][value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                self.models[repo][value["path"]] = self.large_files[value["oid"]]
        self.commit_count += 1
        return 200, {}, {"commitUrl": f"{self.url}/{repo}/commit/{'a' * 40}", "commitOid": "a" * 40}
