import os

import pytest

# Before the clients are imported: both would otherwise send traces to their makers.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
    os.environ[name] = "false"


@pytest.fixture
async def team(site):
    return await site.tenant()
