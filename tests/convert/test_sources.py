"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import threading
import time

import numpy as np
import pytest
from huggingface_hub import constants, hf_api

import combs_jax as cj
from combs_jax.convert.hf_export import write_hf
from tests.support import tiny_params

COMMIT = "c0" * 20


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the same files as org/model and, to those who only list them, as org/gated."""

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, (action, revision, *file) = "/".join(parts[:2]), parts[2:] or ("revision", "main")
        name, files = "/".join(file), self.server.files
        if self.server.down or (self.command == "GET" and name == self.server.drops):
            return  # hangs up without an answer
        if repo not in ("org/model", "org/gated"):
            self.answer(401, error="RepoNotFound")
        elif revision not in ("main", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif action == "revision":
            listing = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(listing).encode())
        elif repo == "org/gated":
            self.answer(401, error="GatedRepo")
        else:
            self.server.fetched += [name] * (self.command == "GET")
            self.answer(200, files[name])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *message):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_hf(tiny_params(), tmp_path)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    server.files |= dict.fromkeys(("pytorch_model.bin", "onnx/model.onnx", "tokenizer.json"), b"not needed")
    server.fetched, server.down, server.drops = [], False, None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    assert cj.load_spec("org/model") == tiny_params().spec
    assert sorted(hub.fetched) == ["config.json", "generation_config.json"]
    for revision in (None, COMMIT):
        params = cj.load("org/model", dtype="float32", revision=revision)
    assert hub.fetched[2:] == ["model.safetensors"]
    np.testing.assert_array_equal(params.embed, tiny_params().embed)


def test_a_shard_of_vision_weights_is_not_fetched(hub):
    hub.files |= {"text.safetensors": hub.files.pop("model.safetensors"), "vision.safetensors": b"not needed"}
    listed = {"model.embed_tokens.weight": "text.safetensors", "vision_tower.x.weight": "vision.safetensors"}
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": listed}).encode()
    assert cj.load("org/model").spec == tiny_params().spec
    assert "vision.safetensors" not in hub.fetched


def test_an_unknown_architecture_costs_no_weights(hub):
    hub.files["config.json"] = b'{"model_type": "bert"}'
    with pytest.raises(cj.CombsError, match="unknown architecture"):
        cj.load("org/model")
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("repo", "revision", "cause"),
    [
        ("org/gated", None, "org/gated is gated.*hf auth login"),
        ("org/modle", None, "org/modle is neither a local path nor a repository.*spelling"),
        ("org/model", "v9", "no revision 'v9'"),
    ],
)
def test_refusals_name_the_cause(hub, repo, revision, cause):
    with pytest.raises(cj.CombsError, match=cause):
        cj.load(repo, revision=revision)


@pytest.mark.parametrize("how", ["down", "offline"])
def test_no_network_with_and_without_a_cached_copy(hub, how, monkeypatch):
    def disconnect(on):
        hub.down = on
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", on and how == "offline")

    for cause, fetch in (("there is no cached copy", cj.load_spec), ("cached copy.*cannot be reached", cj.load)):
        disconnect(True)
        with pytest.raises(cj.CombsError, match=cause):
            cj.load("org/model")
        disconnect(False)
        fetch("org/model")
    disconnect(True)
    assert cj.load("org/model").spec == tiny_params().spec


def test_a_download_that_breaks_off_can_be_repeated(hub):
    hub.drops = "model.safetensors"
    with pytest.raises(cj.CombsError, match="cannot fetch org/model"):
        cj.load("org/model")
    hub.drops = None
    assert cj.load("org/model").spec == tiny_params().spec
