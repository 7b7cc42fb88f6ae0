import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.support.site import MINILM, in_process, submeter, with_embedder

TEXTS = ["What's Python?", " ", "Ünïcode 这是 🦉", "a [SEP] b", "The river runs past the old mill. " * 25]


def cosines(answer, expected):
    got = np.array([item["embedding"] for item in answer["data"]])
    assert np.linalg.norm(got, axis=1) == pytest.approx(np.linalg.norm(expected, axis=1), rel=0.01)
    return (got * expected).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)


def serving(tmp_path, clock, **model):
    return in_process(tmp_path / "data", with_embedder({"models": [], "clusters": [], "endpoints": []}, model), clock)


@pytest.mark.parametrize("source", [MINILM, "intfloat/e5-small-v2"])
async def test_vectors_agree_with_sentence_transformers(tmp_path, clock, source):
    async with serving(tmp_path, clock, source=source) as site:
        answer = await (await site.ready()).operator.embed(TEXTS)
    assert cosines(answer, SentenceTransformer(source, device="cpu").encode(TEXTS)).min() >= 0.999


@pytest.mark.parametrize(
    ("family", "pool"), [("Bert", "cls"), ("XLMRoberta", ("max", "weightedmean")), ("MPNet", "mean")]
)
async def test_other_architectures_and_pools_are_exact_to_rounding(tmp_path, clock, family, pool):
    torch.manual_seed(0)
    sizes = {"hidden_size": 72, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = getattr(transformers, f"{family}Config")(vocab_size=30522, initializer_range=0.2, **sizes)
    getattr(transformers, f"{family}Model")(config).save_pretrained(tmp_path / "bare")
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(tmp_path / "bare")
    reference = SentenceTransformer(str(tmp_path / "bare"), device="cpu")
    reference[1] = type(reference[1])(72, pooling_mode=pool)
    reference.save(str(tmp_path / "model"), create_model_card=False)
    async with serving(tmp_path, clock, source=str(tmp_path / "model"), precision="exact") as site:
        answer = await (await site.ready()).operator.embed(TEXTS)
    assert cosines(answer, reference.encode(TEXTS)).min() >= 0.99999


@pytest.fixture
async def team(smol):
    return await smol.tenant()


async def test_base64_and_floats_agree_whatever_shares_the_step(smol, team):
    together, *alone = await asyncio.gather(
        team.sdk.embeddings.create(model="embed", input=TEXTS), *map(team.embed, TEXTS)
    )
    assert [item.embedding for item in together.data] == [answer["data"][0]["embedding"] for answer in alone]
    assert await smol.ledger(team.name, "prompt_tokens") == 2 * together.usage.prompt_tokens > 0
    assert await team.quota() == (0, 0)


async def test_a_long_input_is_named_or_cut_on_the_side_asked_for(team):
    cats, dogs = "cat " * 254, "dog " * 254
    assert "Input 1 has 257 tokens, and this model takes 256" in (await team.embed([cats, cats + "a"])).message
    for side, kept in (("END", cats), ("START", dogs)):
        assert (await team.embed(cats + "a " * 10**5 + dogs, truncate=side))["data"] == (await team.embed(kept))["data"]


@pytest.mark.parametrize(
    ("given", "fields", "says"),
    [
        ("", {}, "empty"),
        ([], {}, "length >= 1"),
        (["a"] * 97, {}, "limit is 96"),
        ([[9906, 1917]], {}, "check_embedding_ctx_length=False"),
        ("a", {"dimensions": 64}, "matryoshka"),
        ("a", {"model": "chat"}, "/v1/chat/completions"),
    ],
)
async def test_bad_input_is_refused_and_the_next_request_works(team, given, fields, says):
    answer = await team.embed(given, **fields)
    assert answer.status == 400 and says in answer.message
    assert len((await team.embed(["a"] * 96, dimensions=384))["data"]) == 96


async def test_a_matryoshka_model_is_shortened_and_renormalised(embedding_site):
    operator = embedding_site.operator
    await operator.ok("PATCH", "/admin/models/embedder", {"matryoshka": True})
    full, short = [np.array((await operator.embed("a", dimensions=size))["data"][0]["embedding"]) for size in (None, 8)]
    assert short == pytest.approx(full[:8] / np.linalg.norm(full[:8]), abs=1e-6)
    assert "has 384 dimensions" in (await operator.embed("a", dimensions=385)).message
    await embedding_site.set("embed", keywords="Acme")
    assert (await operator.embed(["a", "Acme"])).code == (400, "keywords_filter_violation_error")


async def test_the_command_splits_a_long_file_into_calls(smol, team, tmp_path):
    lines = [f"Line number {n}" for n in range(200)]
    (tmp_path / "in.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    run = ["--url", smol.url, "--key", team.key, "embed"]
    assert (await submeter(*run, tmp_path / "in.txt", "-o", tmp_path / "out.npy"))[0] == 0
    printed = [json.loads(row) for row in (await submeter(*run, lines[0], lines[-1]))[1].splitlines()]
    assert np.load(tmp_path / "out.npy")[[0, 199]].tolist() == [row["embedding"] for row in printed]
    (tmp_path / "in.txt").write_text("\n".join([*lines, "a " * 300]))
    assert "Line 201 of" in (await submeter(*run, tmp_path / "in.txt", "-o", tmp_path / "out.npy"))[1]
    assert np.load(tmp_path / "out.npy").shape == (200, 384)


async def test_evaluate_shows_what_each_threshold_would_serve(smol, team, tmp_path):
    pairs = "A;B;Same\nWhat's Python?;Explain Python;TRUE\nParis to Rome;Rome to Paris;FALSE\n"
    (tmp_path / "pairs.csv").write_text(pairs)
    run = ["--url", smol.url, "--key", team.key, "cache", "evaluate", tmp_path / "pairs.csv", "--json"]
    rows = json.loads((await submeter(*run, "--threshold", 0.75, "--threshold", 0.9))[1])
    assert [(row["hit_rate"], row["false_hit_rate"]) for row in rows] == [(1, 0), (0, 0), (1, 1), (0, 1)]
