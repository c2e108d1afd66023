"""Downloads, revisions and refusals, against a mock hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http

from lesion.core import LesionError, ask
from lesion.core.loading import loading
from lesion.core.model import sizes
from lesion.core.model.spec import ModelSpec

pytestmark = pytest.mark.slow

FIRST, SECOND, THIRD = "a" * 40, "b" * 40, "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.hangs_up is not None and hub.hangs_up in self.path:
            return
        status, headers, body = hub.refusal or self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self):
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, filename = rest.partition("/")
        if name not in self.server.models:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        for branch, (commit, folder) in self.server.models[name].items():
            if revision in (branch, commit):
                if not (path := Path(folder, filename)).is_file():
                    return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
                body = path.read_bytes()
                return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body
        return 404, {"X-Error-Code": "RevisionNotFound"}, b""

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, folder_of):
    """It has `lab/model`, whose branch `step1` is another model. The cache starts empty."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.hangs_up, server.refusal = [], None, None
        server.models = {
            "lab/model": {"main": (FIRST, folder_of("llama")), "step1": (SECOND, folder_of("qwen2"))}
        }
        server.address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(sizes, "get_safetensors_metadata", None)  # the mock has no API
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))  # between retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(name="lab/model", revision=None):
    return loading.load(loading.describe(ModelSpec(name, revision=revision)))


def test_each_revision_loads_its_own_weights_and_is_named_by_its_commit(hub, folder_of):
    for revision, commit, family in ((None, FIRST, "llama"), ("step1", SECOND, "qwen2")):
        assert not sizes.on_disk("lab/model", revision)
        model = load(revision=revision)
        assert model.info.identity.revision == commit
        assert ask("Snow is", model).equals(ask("Snow is", folder_of(family)))
    with pytest.raises(LesionError, match="no such revision"):
        load(revision="step2")


@pytest.mark.parametrize("layout", ["safetensors", "shards", "bin"])
def test_a_downloaded_model_makes_no_request_when_the_hub_hangs_up(hub, tmp_path, layout):
    net, folder = tiny.random_net("llama"), tmp_path / "model"
    tiny.save(net, folder)
    if layout != "safetensors":
        (folder / "model.safetensors").unlink()
    if layout == "shards":
        net.save_pretrained(folder, max_shard_size="100KB")
    if layout == "bin":
        torch.save(net.state_dict(), folder / "pytorch_model.bin")
    hub.models["lab/model"]["main"] = (FIRST, folder)
    expected = ask("Snow is", load())
    hub.hangs_up, hub.requests = "", []
    for revision in (None, "main", FIRST):
        assert sizes.on_disk("lab/model", revision)
        assert ask("Snow is", load(revision=revision)).equals(expected)
    sizes.size_of("lab/model")
    assert "download" not in loading.announcement(load().info)
    assert hub.requests == []


def test_a_new_process_makes_no_request_for_a_downloaded_adapter_in_8_bits(hub, tmp_path, folder_of):
    tiny.with_lora(folder_of("llama")).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "lab/model"}))
    hub.models["lab/adapter"] = {"main": (THIRD, tmp_path / "adapter")}
    assert load("lab/adapter").info.identity.revision == f"{THIRD}+{FIRST}"
    hub.hangs_up, hub.requests = "", []
    environment = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
    script = "import lesion.core; lesion.core.load_model('lab/adapter', precision='8bit')"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True)
    assert (done.returncode, done.stderr, hub.requests) == (0, b"", [])


def test_a_new_commit_does_not_replace_the_downloaded_one(hub, folder_of):
    spec = load().info.spec
    hub.models["lab/model"]["main"] = (THIRD, folder_of("qwen2"))
    assert load().info.spec == spec
    assert load(revision=THIRD).info.config.model_type == "qwen2"


def test_a_partial_download_is_named_and_then_resumed(hub, tmp_path):
    net, folder = tiny.random_net("llama"), tmp_path / "model"
    (Path(tiny.save(net, folder)) / "model.safetensors").unlink()
    net.save_pretrained(folder, max_shard_size="110KB")
    hub.models["lab/model"]["main"], hub.hangs_up = (FIRST, folder), "model-00002"
    with pytest.raises(LesionError, match=r"only partly downloaded \(1 of \d files.*cannot be reached"):
        load()
    assert not sizes.on_disk("lab/model")
    hub.hangs_up, hub.requests = None, []
    load()
    assert not any("model-00001" in path for path in hub.requests)


@pytest.mark.parametrize(
    ("refusal", "sentence"),
    [
        ((429, {"Retry-After": "42"}, b""), r"limiting this machine's requests \(429\). Wait 42 seconds"),
        ((429, {"RateLimit": '"resolvers";r=0;t=55'}, b""), "Wait 55 seconds"),
        ((403, {"X-Error-Code": "GatedRepo"}, b""), "is gated. Accept its terms.*hf auth login"),
        ((404, {"X-Error-Code": "RepoNotFound"}, b""), "Check its spelling"),
        ((503, {}, b""), r"answers with an error \(503\)"),
        (None, "is not downloaded, and the hub cannot be reached"),
    ],
)
def test_the_hubs_refusals_become_sentences(hub, refusal, sentence):
    hub.refusal, hub.hangs_up = refusal, None if refusal else ""
    for attempt in (load, sizes.size_of):
        with pytest.raises(LesionError, match=sentence):
            attempt("lab/model")


def test_an_unsupported_model_is_refused_with_no_request_for_its_weights(hub, tmp_path):
    hub.models["lab/model"]["main"] = (FIRST, tiny.save(tiny.random_net("diffllama"), tmp_path / "model"))
    with pytest.raises(LesionError, match="each head has its own columns"):
        load()
    assert not any(path.endswith("safetensors") for path in hub.requests)


def test_the_tokens_that_end_a_reply_are_downloaded_with_the_model(hub, tmp_path):
    net = tiny.random_net("llama")
    net.generation_config.eos_token_id = [0, 77]
    hub.models["lab/model"]["main"] = (FIRST, tiny.save(net, tmp_path / "model"))
    assert load().tokens.endings == {0, 77}
    hub.hangs_up = ""
    assert load().tokens.endings == {0, 77}


@pytest.mark.parametrize("copy", ["GPTQ", "GGUF"])
def test_a_copy_that_cannot_be_read_names_its_original_with_no_request_for_its_weights(hub, tmp_path, copy):
    (folder := tmp_path / "copy").mkdir()
    (folder / "README.md").write_text("---\nbase_model: lab/model\n---\n")
    if copy == "GPTQ":
        config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
        (folder / "config.json").write_text(json.dumps(config))
    hub.models["lab/copy"] = {"main": (THIRD, folder)}
    with pytest.raises(LesionError, match="the original model, lab/model"):
        load("lab/copy")
    assert all(path.endswith(("config.json", "README.md")) for path in hub.requests)
