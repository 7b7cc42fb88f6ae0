import json

import numpy as np
import pytest
import tokenizers

from submeter.core.replies import join
from submeter.core.requests import ChatRequest, parse
from submeter.engine.core.engine_loop import SequenceOutput
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.sampler import Sampler
from submeter.engine.input.request_processor import RequestProcessor
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.output.output_processor import OutputProcessor
from tests.support.models import write_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
ROME, OSLO = '{"name": "weather", "arguments": {"city": "Ro\\"}me"}}', '{"name": "time", "arguments": {"city": "Oslo"}}'
CALLS = [("weather", {"city": 'Ro"}me'}), ("time", {"city": "Oslo"})]
LLAMA3_SIGNATURE = '"parameters"'


def generate_completion(directory, signature, script, **fields):
    """Simulates a model that writes `script` wherever the token mask allows it.

    Its chat template supports tools, and `signature` in it selects the tool call format.
    """
    write_tokenizer(directory, "{{ tools | tojson }}{{ messages[0].content }}{# " + signature + " #}")
    definition = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    definition.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    definition.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>"])
    definition.save(str(directory / "tokenizer.json"))
    tokenizer, vocab_size = Tokenizer(directory), definition.get_vocab_size()
    body = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 200, **fields}
    request = parse(json.dumps(body).encode(), ChatRequest)
    request_processor = RequestProcessor(tokenizer, vocab_size, 4096)
    (prompt,) = request_processor.build_prompts(request)
    processor = OutputProcessor(request, 0, prompt, tokenizer, vocab_size)
    sequence = Sequence(prompt.token_ids, request_processor.build_sampling_params(request, prompt, 0))
    script_ids, deltas = [*tokenizer.encode_continuation(script), *tokenizer.eos_token_ids], []
    while not (deltas and deltas[-1].finish_reason):
        assert len(deltas) < prompt.max_tokens
        token_mask = processor.wait_for_token_mask and processor.wait_for_token_mask()
        logits = (np.arange(vocab_size) == script_ids[0]).astype(np.float32)
        token_id, _ = Sampler(sequence).sample_token(logits, token_mask)
        output = SequenceOutput(sequence)
        output.token_ids, output.finish_reason = [token_id], "stop" if token_id in tokenizer.eos_token_ids else None
        deltas.append(processor.process_output(output))
        script_ids = script_ids[1:] if token_id == script_ids[0] else script_ids
    (choice,) = join(deltas)
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in choice.tool_calls]
    return choice.reasoning, choice.text, calls, choice.finish_reason


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("signature", "script", "calls"),
    [
        ("<tool_call>", f"<tool_call>\n{ROME}\n</tool_call>\n<tool_call>\n{OSLO}\n</tool_call>", CALLS),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{ROME}, {OSLO}]", CALLS),
        (LLAMA3_SIGNATURE, ROME.replace("arguments", "parameters"), CALLS[:1]),
    ],
)
def test_each_tool_call_format_is_parsed(tmp_path, signature, script, calls, tool_choice):
    actual = generate_completion(tmp_path, signature, script, tools=TOOLS, tool_choice=tool_choice)
    assert actual == ("", "", calls, "tool_calls")


@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
@pytest.mark.parametrize(
    "call",
    [
        '{"name": "time", "parameters": {"city": "Oslo"}}',
        '{"name":"time","parameters":{"city": "Oslo"}}',
        '{ "type": "function", "name": "time", "parameters": {"city": "Oslo"} }',
        '\n{\n    "type": "function",\n    "name": "time",\n    "parameters": {"city": "Oslo"}\n}',
    ],
)
def test_each_variant_of_a_llama3_call_is_parsed(tmp_path, tag, call):
    actual = generate_completion(tmp_path, LLAMA3_SIGNATURE, tag + call, tools=TOOLS)
    assert actual == ("", "", CALLS[1:], "tool_calls")


@pytest.mark.parametrize(("text", "fields"), [("Let me check.", {}), ("", {"response_format": FORMAT})])
def test_the_python_tag_starts_a_call_after_text_or_instead_of_json(tmp_path, text, fields):
    script = text + "<|python_tag|>" + OSLO.replace("arguments", "parameters")
    actual = generate_completion(tmp_path, LLAMA3_SIGNATURE, script, tools=TOOLS, **fields)
    assert actual == ("", text, CALLS[1:], "tool_calls")


@pytest.mark.parametrize("text", [f"See {OSLO}", '{"type": "city"}', '{ "names": []}', '{"na'])
def test_other_json_is_not_a_llama3_call(tmp_path, text):
    assert generate_completion(tmp_path, LLAMA3_SIGNATURE, text, tools=TOOLS) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ("<think>Hm.</think>\n\nHello", {}, ("Hm.", "Hello", [], "stop")),
        ("A <think> tag", {}, ("", "A <think> tag", [], "stop")),
        ("No <tool need", {"tools": TOOLS}, ("", "No <tool need", [], "stop")),
        (f"Look.<tool_call>\n{OSLO}", {"tools": TOOLS}, ("", "Look.", CALLS[1:], "tool_calls")),
        (
            f"<think>Hm.</think>\n{OSLO}",
            {"tools": TOOLS, "tool_choice": TOOLS[1]},
            ("Hm.", "", CALLS[1:], "tool_calls"),
        ),
        ('<think>Hm.</think>\n\n{"city": "A"} and', {"response_format": FORMAT}, ("Hm.", '{"city": "A"}', [], "stop")),
        ('{"city": "A"}', {"tools": TOOLS, "response_format": FORMAT}, ("", '{"city": "A"}', [], "stop")),
        (f"<tool_call>\n{OSLO}", {"tools": TOOLS, "response_format": FORMAT}, ("", "", CALLS[1:], "tool_calls")),
    ],
)
def test_reasoning_text_and_calls_each_go_to_their_field(tmp_path, script, fields, expected):
    assert generate_completion(tmp_path, "<tool_call>", script, **fields) == expected
