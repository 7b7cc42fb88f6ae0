"""Drives a server with wrk."""

import json
import subprocess
import tempfile

CHAT = {"model": "model", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16}
SCRIPT = """
wrk.method, wrk.body = "POST", [==[%s]==]
wrk.headers["Content-Type"], wrk.headers["Authorization"] = "application/json", "Bearer %s"
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, e.status + e.read + e.timeout)
end
"""


def measure(server, connections, seconds, core, body=CHAT, warm_s=2):
    """Requests per second, and the median latency in milliseconds."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(SCRIPT % (json.dumps(body), server.key))
        script.flush()
        command = ["taskset", "-c", str(core), "wrk", "-t1", f"-c{connections}", "--timeout", "30s", "-s", script.name]
        for duration in filter(None, (warm_s, seconds)):
            printed = subprocess.check_output([*command, f"-d{duration}s", f"{server.url}/v1/chat/completions"])
    rate, median_ms, errors = map(float, printed.splitlines()[-1].split())
    if errors:
        raise SystemExit(f"{server.name} failed {errors:.0f} requests.")
    return rate, median_ms
