import json
import shutil
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from submeter.core.errors import InvalidRequest
from submeter.core.requests import ChatRequest, Message
from submeter.core.tuning import Checked, Failed, Hyperparameters
from submeter.engine.input.request_processor import RequestProcessor
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory
from submeter.tuning.dataset import MAX_EXAMPLES, MAX_FAULTS
from submeter.tuning.examples import ExampleEncoder
from submeter.tuning.job import Job
from submeter.tuning.lines import read_conversation
from submeter.tuning.plan import Schedule, resolve
from tests.support.models import MARKERS, write_tokenizer
from tests.support.site import SMOL
from tests.support.tuning import chat, jsonl, pairs, spec_for


@pytest.fixture(scope="module")
def tokenizers(tiny):
    return Tokenizer(tiny), Tokenizer(resolve_model_directory(SMOL, MODEL_PATTERNS))


def encode(tokenizer, row):
    return ExampleEncoder(tokenizer, 4096).encode(read_conversation(json.dumps(row)))


def taught(tokenizer, row):
    """The text of each transcript's loss tokens, with | for an end token."""
    spell = lambda token: b"|" if token in tokenizer.eos_token_ids else tokenizer.decode_token(token)  # noqa: E731
    return [b"".join(map(spell, part.tokens[part.taught])).decode() for part in encode(tokenizer, row)]


def tokens_of(examples):
    return [part.tokens.tolist() for example in examples for part in example]


def refusal(*arguments, **settings):
    with pytest.raises(InvalidRequest) as raised:
        Job.read(spec_for(*arguments, **settings))
    return raised.value


def test_the_command_answers_in_one_line_without_torch(tiny, tmp_path):
    def check(rows, **settings):
        command = [sys.executable, "-X", "importtime", "-m", "submeter.tuning", "check"]
        spec = msgspec.json.encode(spec_for(tiny, tmp_path, rows, **settings))
        done = subprocess.run(command, input=spec, capture_output=True, check=True)
        assert b" torch\n" not in done.stderr
        return msgspec.json.decode(done.stdout, type=Checked | Failed)

    report = check([row | {"category": "x"} for row in pairs(40)], n_epochs=3)
    assert (report.training_examples, report.validation_examples, report.total_steps) == (32, 8, 12)
    assert (report.plan.lora_rank, report.ignored_fields) == (8, ["category"])
    failed = check(pairs(31))
    assert (failed.code, "at least 32" in failed.reason, "has 31" in failed.reason) == (
        "invalid_training_file",
        True,
        True,
    )
    assert "n_epochs" in check(pairs(), n_epochs=0).reason


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n{", "\n\ufeff{").rstrip().encode(),
        lambda text: text.replace('"prompt"', '"messages": null, "Prompt "').encode(),
        lambda text: (
            text.replace('"prompt"', '"messages": [{"Role": " User", "Content"')
            .replace(', "completion"', '}, {"role": "ASSISTANT", "content"')
            .replace("}\n", "}]}\n")
            .encode()
        ),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tiny, tmp_path, saved):
    clean, other = (Job.read(spec_for(tiny, tmp_path, rows)) for rows in (pairs(), saved(jsonl(pairs()))))
    assert tokens_of(other.training) == tokens_of(clean.training)


def test_faults_are_named_by_line_all_at_once(tiny, tmp_path):
    faults = [
        ('{"prompt": "a", "comp', "truncated"),
        ([1], "Expected `object`"),
        ({"prompt": "a"}, "missing required field `completion`"),
        ({"prompt": "a", "completion": {"b": 1}}, "$.completion"),
        ({"prompt": " ", "completion": "b"}, "prompt is empty"),
        ({"prompt": "a", "completion": ""}, "reply is empty"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "same name"),
        ({"prompt": "a" * 200, "completion": "b"}, "holds 100"),
        ({"prompt": "a" * 200_000, "completion": "b"}, "more than"),
        (chat("a"), "no `assistant` reply"),
        (chat("a", "b") | {"completion": "c"}, "both"),
        (chat("a", "b") | {"tools": [{}]}, "`tools`"),
        (chat([{"type": "image_url"}], "b"), "only text"),
        (chat(*"ab" * 501), "length <= 1000"),
        ({"messages": [{"role": "human", "content": "a"}]}, "Message 1: Invalid enum value 'human'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "Message 1 has no text"),
        ('{"prompt": ' + "[" * 100_000, "nested over 100"),
        ('{"prompt": "\\ud800", "completion": "b"}', "surrogate"),
    ]
    error = refusal(tiny, tmp_path, [*pairs(), "", *(row for row, _ in faults)], context_tokens=100)
    for number, (said, (_, cause)) in enumerate(zip(error.message.splitlines(), faults, strict=True), 34):
        assert said.startswith(f"Line {number}: ")
        assert cause in said


def test_a_hopeless_file_is_refused_briefly(tiny, tmp_path):
    assert len(refusal(tiny, tmp_path, ["a,b"] * 1000).message.splitlines()) == MAX_FAULTS + 1
    assert "over 200,000" in refusal(tiny, tmp_path, ["{}"] * (MAX_EXAMPLES + 1)).message
    assert "Line 1 is not UTF-8" in refusal(tiny, tmp_path, '{"prompt": "é"}'.encode("cp1252")).message


def test_an_example_may_fill_the_context_exactly(tiny, tmp_path):
    rows = [*pairs(), {"prompt": "a" * 100, "completion": 7}]
    longest = Job.read(spec_for(tiny, tmp_path, rows)).summary().longest_tokens
    assert Job.read(spec_for(tiny, tmp_path, rows, context_tokens=longest)).summary().longest_tokens == longest
    assert f"Line 33: It has {longest} tokens" in refusal(tiny, tmp_path, rows, context_tokens=longest - 1).message


@pytest.mark.parametrize("template", ["", "{% for m in messages %}{{ m.content }}\n{% endfor %}"])
def test_a_model_that_could_not_learn_to_stop_is_refused(tiny, tmp_path, template):
    shutil.copy(tiny / "config.json", tmp_path)
    write_tokenizer(tmp_path, template)
    assert refusal(tmp_path, tmp_path, pairs()).code == "unsupported_model"


def test_the_split_and_the_order_follow_the_seed(tiny, tmp_path):
    first, again, other = (Job.read(spec_for(tiny, tmp_path, pairs(52), seed=n, n_epochs=2)) for n in (-1, -1, 1))
    assert tokens_of(first.validation) == tokens_of(again.validation) != tokens_of(other.validation)
    assert len(set(map(tuple, tokens_of(first.training + first.validation)))) == 52
    batches = list(first.batches())
    epochs = [[row for batch in part for row in tokens_of(batch)] for part in (batches[:6], batches[6:])]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(tokens_of(first.training))


texts = st.lists(st.sampled_from([*MARKERS, "<|im_end|>", "<|im_start|>", "ANSWER", "a", " ", "\n", "🦉"])).map("".join)


@given(texts.filter(str.strip), texts.filter(str.strip))
def test_the_prompt_is_as_served_and_only_the_completion_is_taught(tokenizers, prompt, completion):
    row = {"prompt": prompt, "completion": completion}
    for tokenizer in tokenizers:
        request = ChatRequest(model="m", messages=[Message("user", prompt)])
        (served,), (part,) = (
            RequestProcessor(tokenizer, 50_000, 4096).build_prompts(request),
            encode(tokenizer, row),
        )
        assert part.tokens[~part.taught].tolist() == part.tokens[: len(served.token_ids)].tolist() == served.token_ids
        assert taught(tokenizer, row) == [" " * tokenizer.adds_prefix_space + completion + "|"]


def test_each_reply_of_a_chat_is_taught_in_one_transcript(tokenizers):
    row = chat("Hi", "One", "More", "Two", "More", "Three")
    row["messages"][3]["weight"] = 0
    assert taught(tokenizers[1], row) == ["One|Three|"]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(row["messages"])["input_ids"]
    assert tokens_of([encode(tokenizers[1], row)]) == [expected[:-1]]  # The template ends with a line break.


def test_a_tool_call_is_taught_as_the_template_writes_it(tokenizers):
    row = chat("Weather?", None)
    row["messages"][1]["tool_calls"] = [{"function": {"name": "look", "arguments": '{"city": "Bern"}'}}]
    assert taught(tokenizers[0], row) == [' look{"city": "Bern"}|']


@pytest.mark.parametrize(
    ("last_turn", "expected"),
    [
        ("{% if m.role == 'assistant' %}<think></think>{% endif %}", ["One|Two|"]),  # As Qwen3 does.
        ("{% if m.role == 'user' %}Be brief.{% endif %}", ["One|", "Two|"]),  # As Mistral places a system prompt.
    ],
)
def test_a_template_that_treats_the_last_turn_apart(tmp_path, last_turn, expected):
    turn = "[TURN]{{ m.role }}:{% if loop.last %}" + last_turn + "{% endif %}{{ m.content }}</s>"
    write_tokenizer(tmp_path, "{% for m in messages %}" + turn + "{% endfor %}[TURN]assistant:")
    assert taught(Tokenizer(tmp_path), chat("Hi", "One", "More", "Two")) == expected


@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"method": "t-few", "lora_rank": 4}, "lora_rank"),
        ({"early_stopping_patience": 0, "early_stopping_threshold": 0.1}, "early_stopping_threshold"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tiny, tmp_path, settings, param):
    assert refusal(tiny, tmp_path, pairs(), **settings).param == param


def test_what_is_asked_for_is_used():
    asked = Hyperparameters(learning_rate=0.01, learning_rate_multiplier=2, lora_rank=4, early_stopping_threshold=0.1)
    plan = resolve(asked, "lora", 128, 4096)
    assert (plan.learning_rate, plan.lora_rank, plan.lora_alpha, plan.early_stopping_patience) == (0.02, 4, 8, 3)
    stalled = Schedule(plan, 128).stalled
    assert (stalled([2, 1, 0.99, 0.95, 0.91]), stalled([2, 1, 0.99, 0.95, 0.89])) == (True, False)


@given(st.integers(26, 4000), st.none() | st.integers(1, 4096), st.integers(1, 3))
def test_every_step_learns_and_every_epoch_ends_with_a_validation(examples, batch_size, epochs):
    schedule = Schedule(
        resolve(Hyperparameters(batch_size=batch_size, n_epochs=epochs), "lora", examples, 576), examples
    )
    steps = range(1, schedule.total_steps + 1)
    rates, validated = list(map(schedule.learning_rate, steps)), set(filter(schedule.validates, steps))
    assert 0 < min(rates) <= max(rates) == schedule.plan.learning_rate
    assert {schedule.steps_per_epoch * (epoch + 1) for epoch in range(epochs)} <= validated
    assert len(validated) <= 4 * epochs
