"""Stands between schemathesis and the server, and sends each request as every role.

It alone holds the keys, so whatever is generated, no model is ever given an address or a command but its own.
"""

import json
import re
from collections import Counter
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

PATIENCE_S = 20
JOBS, IMPORTS = "/v1/fine_tuning/jobs", "/v1/custom-models"
LEAST = {
    JOBS: {"model": "", "training_file": ""},
    "/v1/batches": {"input_file_id": "", "endpoint": "/v1/chat/completions"},
    "/v1/responses": {"model": "", "input": "Hello"},
}
"""What makes a thing, where a generated body hardly ever does. The empty fields get real names."""


class Relay:
    def __init__(self, site, keys, templates, names, model, adapter, chance):
        """`names` maps a collection in a path, or a field, to something that exists. `adapter` has two real files."""
        self.adapter, self.made, self.followed = adapter, set(), 0
        self.site, self.keys, self.names, self.model, self.chance = site, keys, names, model, chance
        self.templates = {each: re.compile(re.sub(r"\{\w+\}", "[^/]+", each)) for each in templates}
        self.statuses, self.faults, self.served = Counter(), {}, Counter()

    async def answer(self, request):
        path, query, body = request.rel_url.raw_path, request.rel_url.raw_query_string, await request.read()
        template = min((each for each, form in self.templates.items() if form.fullmatch(path)), default=path)
        try:
            fields = json.loads(body)
        except ValueError:
            fields = None
        kind = request.headers.get("Content-Type", "")
        linked = any(f"{unquote(path)}/".startswith(each) for each in self.made)
        if self.chance.random() < 0.8:
            if (request.method, path) == ("POST", IMPORTS):
                kind, body = await self._import()
            if not linked and (request.method != "DELETE" or self.chance.random() < 0.05):
                path = template.replace("{verdict}", "approve").replace("{part}", "adapter_config.json")
                path = re.sub(r"([\w-]+)/\{\w+\}", lambda part: f"{part[1]}/{self.names.get(part[1], 'x')}", path)
            query = re.sub(r"\b(tenant|cluster)=[^&]*", r"\1=team", query)
            if isinstance(fields, dict):
                if path in LEAST and self.chance.random() < 0.5:
                    fields = dict(self.chance.sample(list(fields.items()), min(len(fields), 1))) | LEAST[path]
                known = self.names | ({"model": "base"} if "/admin/" in path else {})
                known |= {"model": "embed"} if "embeddings" in path else {}
                known |= {"model": "tunable", "cluster": "gym"} if path == JOBS else {}
                fields |= {name: known[name] for name in fields.keys() & known.keys() if isinstance(fields[name], str)}
        if "/admin/apply" in unquote(path):
            query = f"dry_run=true&prune={self.chance.random() < 0.5}"
        if "/admin/models" in unquote(path):
            body = b""
            if isinstance(fields, dict):
                fields = {name: value for name, value in fields.items() if name != "command"} | self.model
        body = json.dumps(fields).encode() if isinstance(fields, dict) else body
        url = URL(f"{self.site.url}{path}?{query}", encoded=True)
        answers = []
        costly = request.method == "POST" and path in (JOBS, IMPORTS)  # Each is checked by a process of its own.
        for role in [self.chance.choice(list(self.keys))] if costly else self.keys:
            headers = {"Authorization": f"Bearer {self.keys[role]}", "Content-Type": kind}
            status, answer = await self._send(request.method, url, body, headers)
            self.statuses[status] += 1
            if status in (500, "no answer"):
                self.faults.setdefault(f"{status}: {request.method} {template}", f"{role} {url} {body[:1000]}")
            elif status < 400:
                self.served[request.method, template] += 1
                self.followed += linked
                answers.append(answer)
        return self._link(path, answers[0]) if answers else web.json_response({}, status=400)

    def _link(self, path, answer):
        """Tells schemathesis what was made. A request that names it is then passed on with its own path."""
        name = answer.get("name") or answer.get("id")
        if name:
            self.made.add(f"{unquote(path)}/{name}/")
        return web.json_response({"id": name})

    async def _import(self):
        """A real adapter, as often as not with a few of its first bytes changed."""
        form = aiohttp.FormData({"model": "tunable"})
        for field, data in zip(("config", "weights"), map(bytearray, self.adapter), strict=True):
            for _ in range(self.chance.choice([0, 0, 0, 1, 3])):
                data[self.chance.randrange(min(len(data), 1000))] = self.chance.choice(b'019-e."[]{},\0\xff')
            form.add_field(field, bytes(data), filename=field)
        return (whole := form()).content_type, await whole.as_bytes()

    async def _send(self, method, url, body, headers):
        options = {"allow_redirects": False, "timeout": aiohttp.ClientTimeout(PATIENCE_S)}
        try:
            async with self.site.http.request(method, url, data=body, headers=headers, **options) as response:
                failed = b'"internal_error"' in (data := await response.read())
                made = method == "POST" and response.content_type == "application/json"
                return 500 if failed else response.status, json.loads(data) if made else {}
        except TimeoutError, aiohttp.ClientError:
            return "no answer", {}
