"""Model files that are corrupt, or small but expensive to parse."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from submeter.core.errors import InvalidRequest
from submeter.engine.models.tensor_files import index_tensors
from tests.engine.adapters.test_adapter_files import MODEL_CONFIG, encode_lora


def test_a_huge_header_is_not_parsed(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(encode_lora(__metadata__={"a": " " * 2**22}))
    with pytest.raises(InvalidRequest, match="over 4 MiB"):
        index_tensors(tmp_path)


def test_a_truncated_weight_file_is_refused(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(encode_lora()[:-1])
    with pytest.raises(InvalidRequest, match="Download it again"):
        index_tensors(tmp_path)


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves only a `config.json`. It closes each connection, since a timeout overflows only in a new one."""

    commit = "a" * 40
    config = json.dumps(MODEL_CONFIG).encode()

    def do_HEAD(self):
        body = self.config
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(body), "oid": "b" * 40}]).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "a/b", "sha": self.commit, "siblings": [{"rfilename": "config.json"}]}).encode()
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "ETag": '"1"', "X-Repo-Commit": self.commit}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


def test_a_worker_downloads_although_the_hub_timeouts_are_huge(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        environment |= dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
        command = [sys.executable, "-m", "submeter.engine", "describe", "chat", "a/b"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert json.loads(result.stdout).get("revision") == MockHubHandler.commit, result.stdout + result.stderr
