"""The Hub as it hands out large files: by a redirect to a signed address on another server."""

import json
import re
import urllib.parse

from tests.support.downloads import Downloads, digest, size_of

COMMIT = "c" * 40


class SigningHub:
    def __init__(self, address="127.0.0.1"):
        self.hub, self.cdn = Downloads(address), Downloads(address)
        self.key = 0  # the addresses that were signed with another one have expired
        self.needs_bounded_ranges = False  # as the largest files do

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.hub, self.cdn:
            pass

    def add_repository(self, name, files):
        tree = []
        for file, content in files.items():
            lfs = {"oid": digest(content), "size": size_of(content), "pointerSize": 135}
            tree.append({"type": "file", "path": file, "oid": "0" * 40, "size": lfs["size"]})
            tree[-1]["lfs"] = lfs
            self.hub.hooks[f"/{name}/resolve/{COMMIT}/{file}"] = self._resolver(file, lfs)
            self.cdn.files[f"/{file}"], self.cdn.hooks[f"/{file}"] = content, self._check
        about = json.dumps({"id": name, "sha": COMMIT}).encode()
        api = f"/api/models/{name}"
        self.hub.files |= {api: about, f"{api}/revision/main": about}
        self.hub.files[f"{api}/tree/{COMMIT}"] = json.dumps(tree).encode()

    def signed(self, file, for_range=None):
        query = urllib.parse.urlencode({"key": self.key, "for": for_range or ""})
        return f"{self.cdn.url}/{file}?{query}"

    def _resolver(self, file, lfs):
        def redirect(request):
            # A range that the Hub is shown becomes part of the signature.
            return 302, {
                "Location": self.signed(file, request.headers["Range"]),
                "X_Repo_Commit": COMMIT,
                "X_Linked_ETag": f'"{lfs["oid"]}"',
                "X_Linked_Size": lfs["size"],
            }

        return redirect

    def _check(self, request):
        signed = dict(urllib.parse.parse_qsl(request.path.partition("?")[2]))
        asked = request.headers["Range"] or ""
        if signed.get("key") != str(self.key) or signed.get("for", asked) != asked:
            return 403, {}
        if self.needs_bounded_ranges and not re.fullmatch(r"bytes=\d+-\d+", asked):
            return 400, {}
        return None
