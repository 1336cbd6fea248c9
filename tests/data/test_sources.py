"""Files, globs and folders, and hub data sets from a small stand-in for the hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from kdhpc.data.sources import keyed_settings, source_files
from kdhpc.errors import KdhpcError
from kdhpc.spec.sections import DataSettings
from tests import tiny
from tests.data.helpers import ids_of
from tests.data.test_readers import ROWS

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
HUB_ROWS = tiny.dialogues(4)
FILES = {
    COMMITS["main"]: {"train.jsonl": HUB_ROWS[0], "test.jsonl": HUB_ROWS[1]},
    COMMITS["v1"]: {"train.jsonl": HUB_ROWS[2], "test.jsonl": HUB_ROWS[3]},
}
SCRIPT = """
import json, sys
from kdhpc.data.sources import pin_sources, source_files
from kdhpc.errors import KdhpcError
from kdhpc.spec.sections import DataSettings
for path in json.loads(sys.argv[1]):
    try:
        pinned = pin_sources(DataSettings(path=path)).model_dump(mode="json", exclude_unset=True)
        rows = [json.loads(file.read_text())["id"] for file in source_files(DataSettings(**pinned))]
        print(pinned["path"][0]["revision"], *rows)
    except KdhpcError as error:
        print(repr(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api").split("/")[2:]
        action, revision, name = [*parts[2:], "", "", ""][:3]
        commit = COMMITS.get(revision or "main", revision)
        files = {name: json.dumps(row).encode() for name, row in FILES.get(commit, {}).items()}
        entries = [{"type": "file", "path": n, "size": len(data), "oid": "0" * 40} for n, data in files.items()]
        info = {"id": "lab/talks", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        answers = {"tree": entries, "paths-info": [entry for entry in entries if entry["path"] in asked]}
        body = files.get(name) if action == "resolve" else json.dumps(answers.get(action, info)).encode()
        error = "RepoNotFound" if parts[:2] != ["lab", "talks"] else "EntryNotFound" if body is None else ""
        body = b"" if error else body
        self.send_response(404 if error else 200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for key, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def test_a_split_is_fixed_at_a_commit_and_then_works_offline(tmp_path):
    def pinned(paths, **more):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1", **more}
        command = [sys.executable, "-c", SCRIPT, json.dumps(paths)]
        ended = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.splitlines()

    paths = ["lab/talks", {"path": "lab/talks", "split": "test", "revision": "v1"}]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        *found, wrong_split, absent = pinned([*paths, {"path": "lab/talks", "split": "tset"}, "lab/absent"])
        server.shutdown()
    assert found == [f"{COMMITS['main']} d0", f"{COMMITS['v1']} d3"]
    assert "Did you mean 'test'" in wrong_split and "'lab/absent' is no local path" in absent
    *again, unfetched = pinned([*paths, "lab/other"], HF_HUB_OFFLINE="1")
    assert again == found and "cannot be fetched" in unfetched


def test_globs_folders_and_lists(prepared, tmp_path):
    (tmp_path / "in [1]/deep").mkdir(parents=True)
    files = [
        tiny.write_jsonl(tmp_path / "in [1]" / name, ROWS[n::2]) for n, name in enumerate(["a.jsonl", "deep/b.jsonl"])
    ]
    for ignored in ("README.md", ".hidden.jsonl"):
        (tmp_path / "in [1]" / ignored).write_text("no data")
    expected = [row["id"] for row in ROWS[::2] + ROWS[1::2]]
    for path in (tmp_path / "in [1]", tmp_path / "in*/**/*.jsonl", tuple(map(str, files))):
        assert ids_of(prepared(path)) == expected
    settings = DataSettings(path=str(files[1]), eval_path=str(files[0]), chat_template="chatml-tools")
    assert [file.name for file in source_files(settings)] == ["b.jsonl", "a.jsonl", "chatml-tools.jinja"]


def test_a_folder_s_test_files_are_not_trained_on_unasked(prepared, tmp_path):
    (tmp_path / "set").mkdir()
    for name, row in zip(["train-00.jsonl", "train-01.jsonl", "test-00.jsonl"], ROWS, strict=False):
        tiny.write_jsonl(tmp_path / "set" / name, [row])
    with pytest.raises(KdhpcError, match=r"also test-00.jsonl.*split: train"):
        prepared(tmp_path / "set")
    assert ids_of(prepared(({"path": str(tmp_path / "set"), "split": "train"},))) == ["r0", "r1"]
    with pytest.raises(KdhpcError, match="no files of a split 'test'"):
        prepared(({"path": str(tmp_path / "set/train-00.jsonl"), "split": "test"},))


@pytest.mark.parametrize("names", [("Train.jsonl", "Test.jsonl"), ("train.jsonl", "test/a.jsonl")])
def test_splits_are_told_apart_in_any_letter_case_and_at_any_depth(tmp_path, names):
    (tmp_path / "test").mkdir()
    for name in names:
        (tmp_path / name).touch()
    for split, name in zip(("train", "test"), names, strict=True):
        assert source_files(DataSettings(path={"path": str(tmp_path), "split": split})) == [tmp_path / name]


def test_the_key_covers_which_source_a_file_is_in_but_no_name(tmp_path):
    def key(train, held_out, **more):
        return keyed_settings(
            DataSettings(path={"path": f"{tmp_path}/{train}", **more}, eval_path=f"{tmp_path}/{held_out}")
        )

    for name in "abc":
        (tmp_path / f"{name}.jsonl").touch()
    assert key("a.jsonl", "b.jsonl") == key("b.jsonl", "c.jsonl") != key("b.jsonl", "c.jsonl", weight=2)
    assert key("[ab].jsonl", "c.jsonl") != key("a.jsonl", "[bc].jsonl")


def test_a_missing_file_is_named(prepared, tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(KdhpcError, match=r"no data at .*trian.jsonl. Did you mean 'train.jsonl'"):
        prepared(tmp_path / "trian.jsonl")
    with pytest.raises(KdhpcError, match="neither a file nor a built-in template"):
        prepared(ROWS, chat_template="chatml")
