import json

import pytest
from transformers import PreTrainedTokenizerFast

from submeter.core.requests import Message
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.input.tool_formats import HERMES_FORMAT, MISTRAL_FORMAT
from tests.support.models import write_tokenizer

MESSAGES = [{"role": "user", "content": "Hi <b>é"}, {"role": "assistant", "content": "Yes"}]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {}}}
DEFAULT_TEMPLATE = "{{ bos_token }}{% for m in messages %}[TURN]{{ m.content }}{% endfor %}"
TOOL_TEMPLATE = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + DEFAULT_TEMPLATE


def assert_prompt_equals_transformers(directory, functions=None):
    tools = functions and [{"type": "function", "function": function} for function in functions]
    config = json.loads((directory / "tokenizer_config.json").read_text()) | {"eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    reference = PreTrainedTokenizerFast.from_pretrained(directory)
    expected = reference.apply_chat_template(MESSAGES, tools=tools, add_generation_prompt=True, tokenize=False)
    assert Tokenizer(directory).render_chat([Message(**m) for m in MESSAGES], {}, tools=functions) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {% endgeneration %}\n{% endfor %}",
        "{% set x = 1 %} {%- generation -%} {% set x = 2 %}{{ x }} {%- endgeneration -%} {{ x }}",
        "{{ messages | tojson }}{{ messages | tojson(true) }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ documents is none }}{{ tools is none }}{{ pad_token is defined }}{{ bos_token is defined }}",
    ],
)
def test_template_features_render_as_in_transformers(tmp_path, template):
    write_tokenizer(tmp_path, template)
    assert_prompt_equals_transformers(tmp_path)


@pytest.mark.parametrize("functions", [None, [FUNCTION]])
@pytest.mark.parametrize("layout", ["config", "files"])
def test_the_tool_use_template_is_selected_as_in_transformers(tmp_path, layout, functions):
    if layout == "config":
        templates = {"rag": "{{ 1 }}", "tool_use": TOOL_TEMPLATE + "<tool_call>", "default": DEFAULT_TEMPLATE}
        write_tokenizer(tmp_path, [{"name": name, "template": source} for name, source in templates.items()])
    else:
        write_tokenizer(tmp_path)
        (tmp_path / "chat_template.jinja").write_text(DEFAULT_TEMPLATE)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE + "<tool_call>")
    assert_prompt_equals_transformers(tmp_path, functions)


def test_the_tool_use_template_determines_the_call_format(tmp_path):
    templates = {"default": DEFAULT_TEMPLATE, "tool_use": TOOL_TEMPLATE + "[TOOL_CALLS]"}
    write_tokenizer(tmp_path, [{"name": name, "template": source} for name, source in templates.items()])
    assert Tokenizer(tmp_path).tool_call_format is MISTRAL_FORMAT


@pytest.mark.parametrize("suffix", ["Action: name(arguments)", "[TOOL_CALLS]{% if %}"])
def test_an_unrecognized_or_invalid_tool_use_template_falls_back_to_default(tmp_path, suffix):
    templates = {"default": DEFAULT_TEMPLATE, "tool_use": TOOL_TEMPLATE + suffix}
    write_tokenizer(tmp_path, [{"name": name, "template": source} for name, source in templates.items()])
    tokenizer = Tokenizer(tmp_path)
    prompt = tokenizer.render_chat([Message(**m) for m in MESSAGES], {}, tools=[FUNCTION])
    assert "You can call these functions" in prompt and tokenizer.tool_call_format is HERMES_FORMAT
