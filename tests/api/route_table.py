"""How to try each route. `<file>` and its like stand for objects of the tenant `hers`, whose own names are `hers`."""

from dataclasses import dataclass

from tests.support.site import HELLO


@dataclass(frozen=True)
class Try:
    role: str | None
    """The least that is served. None is anyone, with no key."""
    path: str | None = None
    """By default, the template."""
    body: dict | None = None
    form: dict | None = None
    hers: bool = True
    """It names something of hers, so other tenants must be refused. Otherwise they must be shown nothing of hers."""
    served: int = 200
    """What its rightful caller gets. That shows that the refusals were not for a fault in the request."""
    audited: bool = True


def anyone(role, path=None, body=None, **more):
    return Try(role, path, body, hers=False, **more)


def call(**body):
    return Try("user", body={"model": "hers", **body}, audited=False)


def record(noun, name, writer, body, *, hers=True):
    """The five routes of a kind. The one that is created is the one that is deleted."""
    many = f"/admin/{noun}s"
    return {
        f"POST {many}": Try(writer, body={"name": "new", **body[0]}),
        f"GET {many}": anyone("manager"),
        f"GET {many}/{{name}}": Try("manager", f"{many}/{name}", hers=hers),
        f"PATCH {many}/{{name}}": Try(writer, f"{many}/{name}", body[1]),
        f"DELETE {many}/{{name}}": Try(writer, f"{many}/{'new' if writer == 'operator' else 'hers-spare'}"),
    }


REMOTE = {"engine": "remote", "url": "<upstream>", "source": "other"}
SAID = {"items": [{"role": "user", "content": "hers"}]}
JOBS, TALK = "/v1/fine_tuning/jobs", "/v1/conversations/<conversation>"
QUERY_PARAMETERS = {
    *("tenant", "after", "limit", "order", "purpose", "stream", "since", "until", "month", "format", "dry_run"),
    *("prune", "state", "code", "error", "search", "hours", "cluster", "models", "folder"),
}
"""For a tenant only `tenant` could choose whose objects are served, and every route is tried with it too."""

# Rightful callers go through these in order, so what removes an object comes after what uses it.
TRIES = {
    **{f"GET {path}": anyone(None) for path in ("/health", "/ready", "/openapi.json", "/auth/methods")},
    "GET /docs": anyone(None, served=307),
    "GET /metrics": anyone(None),
    "GET /auth/session": anyone(None, served=401),
    "POST /auth/session": anyone(None, body={"key": "sk-wrong"}, served=401, audited=False),
    "DELETE /auth/session": anyone(None, audited=False),
    "GET /auth/oidc": anyone(None, served=303),
    "GET /auth/oidc/callback": anyone(None, served=303),
    "POST /v1/chat/completions": [
        call(messages=HELLO),
        call(model="chat", messages=HELLO, conversation="<conversation>"),
    ],
    "POST /v1/completions": call(prompt="Hello"),
    "POST /v1/embeddings": Try("user", body={"model": "hers", "input": "Hello"}, served=400, audited=False),
    "POST /v1/messages": call(messages=HELLO, max_tokens=1),
    "POST /v1/messages/count_tokens": call(messages=HELLO),
    "POST /v1/responses": [
        call(input="Hello"),
        call(model="chat", input="Hello", previous_response_id="<response>"),
        call(model="chat", input="Hello", conversation="<conversation>"),
    ],
    "POST /v1/prompt": [
        Try("user", body={"query": "PROMPT 'a' USING hers"}, audited=False),
        Try("user", body={"query": "PROMPT 'a' USING hers", "background": True}, served=202),
        Try("user", body={"query": "PROMPT '{a}' GIVEN SELECT a FROM hers", "dry_run": True}, audited=False),
        Try(
            "user",
            body={"query": "PROMPT '{a}' GIVEN SELECT a FROM t", "dataset_file_id": "<dataset>", "dry_run": True},
            audited=False,
        ),
    ],
    "GET /v1/models": anyone("user"),
    "GET /v1/models/{name}": Try("user", "/v1/models/hers"),
    "GET /v1/quota": anyone("user"),
    "GET /v1/responses/{name}": Try("user", "/v1/responses/<response>"),
    "GET /v1/responses/{name}/input_items": Try("user", "/v1/responses/<response>/input_items"),
    "DELETE /v1/responses/{name}": Try("user", "/v1/responses/<response>"),
    "POST /v1/conversations": anyone("user", body={}, audited=False),
    "GET /v1/conversations/{name}": Try("user", TALK),
    "POST /v1/conversations/{name}": Try("user", TALK, {"metadata": {}}, audited=False),
    "POST /v1/conversations/{name}/items": Try("user", f"{TALK}/items", SAID, audited=False),
    "GET /v1/conversations/{name}/items": Try("user", f"{TALK}/items"),
    "GET /v1/conversations/{name}/items/{item}": Try("user", f"{TALK}/items/<item>"),
    "DELETE /v1/conversations/{name}/items/{item}": Try("user", f"{TALK}/items/<item>"),
    "DELETE /v1/conversations/{name}": Try("user", TALK),
    "POST /v1/batches": Try("user", body={"input_file_id": "<file>", "endpoint": "/v1/chat/completions"}),
    "POST /v1/prompt/csv": anyone("user", body={"rows": []}, audited=False),
    "GET /v1/batches/{batch_id}/csv": Try("user", "/v1/batches/<batch>/csv", served=400),
    "GET /v1/batches": anyone("user"),
    "GET /v1/batches/{batch_id}": Try("user", "/v1/batches/<batch>"),
    "POST /v1/batches/{batch_id}/cancel": Try("user", "/v1/batches/<batch>/cancel"),
    f"POST {JOBS}": Try("user", body={"model": "tunable", "training_file": "<file>"}, served=400, audited=False),
    f"GET {JOBS}": anyone("user"),
    f"GET {JOBS}/{{job_id}}": Try("user", f"{JOBS}/<job>"),
    f"GET {JOBS}/{{job_id}}/events": Try("user", f"{JOBS}/<job>/events"),
    f"GET {JOBS}/{{job_id}}/checkpoints": Try("user", f"{JOBS}/<job>/checkpoints"),
    f"POST {JOBS}/{{job_id}}/cancel": Try("user", f"{JOBS}/<job>/cancel"),
    "POST /v1/files": anyone("user", form={"purpose": "user_data", "file": b"text"}),
    "GET /v1/files": anyone("user"),
    "GET /v1/files/bucket": anyone("user", served=400),  # tests/support/buckets.py tries its confinement.
    "GET /v1/files/{file_id}": Try("user", "/v1/files/<file>"),
    "GET /v1/files/{file_id}/content": Try("user", "/v1/files/<file>/content"),
    "DELETE /v1/files/{file_id}": Try("user", "/v1/files/<file>"),
    "POST /v1/custom-models": Try(
        "user", form={"model": "hers", "config": b"{}", "weights": b"0"}, served=400, audited=False
    ),
    "GET /v1/custom-models": anyone("user"),
    "GET /v1/custom-models/{name}": Try("user", "/v1/custom-models/ft:tunable:hers:v1"),
    "GET /v1/custom-models/{name}/files/{part}": Try(
        "user", "/v1/custom-models/ft:tunable:hers:v1/files/adapter_config.json"
    ),
    "DELETE /v1/custom-models/{name}": Try("manager", "/v1/custom-models/ft:tunable:hers:v1"),
    "DELETE /v1/models/{name}": Try("manager", "/v1/models/ft:tunable:hers:v2"),
    **{
        f"GET /admin/{name}": Try("operator")
        for name in ("gateways", "machines", "replicas", "usage/total", "bill/total")
    },
    "GET /admin/replicas/{replica_id}/log": Try("operator", "/admin/replicas/<replica>/log"),
    "GET /admin/clusters/{name}/demand": Try("manager", "/admin/clusters/hers/demand"),
    **record("tenant", "hers", "operator", ({}, {"groups": {"hers": "user"}})),
    **record("shape", "default", "operator", ({}, {"price_per_hour": 1}), hers=False),
    **record("model", "base", "operator", (REMOTE, {"license": "MIT"}), hers=False),
    **record("endpoint", "hers", "manager", ({"cluster": "hers"}, {"keywords": "hers"})),
    **record("cluster", "hers", "manager", ({"model": "base", "tenant": "hers"}, {"replicas": 2})),
    "POST /admin/apply": Try("operator", body={"tenants": [{"name": "applied"}]}),
    "POST /admin/tenants/{tenant}/keys": Try("manager", "/admin/tenants/hers/keys", {}),
    "GET /admin/tenants/{tenant}/keys": Try("manager", "/admin/tenants/hers/keys"),
    "DELETE /admin/tenants/{tenant}/keys/{name}": Try("manager", "/admin/tenants/hers/keys/hers-spare"),
    "GET /admin/tenants/{tenant}/quota": Try("manager", "/admin/tenants/hers/quota"),
    "DELETE /admin/tenants/{tenant}/cache": Try("manager", "/admin/tenants/hers/cache"),
    "POST /admin/tenants/{tenant}/limit-requests": Try(
        "manager", "/admin/tenants/hers/limit-requests", {"limit": "units", "units": 20}
    ),
    "GET /admin/limit-requests": anyone("manager"),
    "POST /admin/limit-requests/{name}/{verdict}": Try("operator", "/admin/limit-requests/<request>/decline"),
    "DELETE /admin/limit-requests/{name}": Try("manager", "/admin/limit-requests/<request>"),
    "POST /admin/estimate": Try("manager", body={"model": "base", "tenant": "hers"}, audited=False),
    **{f"GET /admin/{name}": anyone("manager") for name in ("usage", "limits", "bill", "audit")},
}
