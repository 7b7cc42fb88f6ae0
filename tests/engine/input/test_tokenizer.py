import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from submeter.core.errors import InvalidRequest
from submeter.core.requests import Message
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory
from tests.support.models import MARKERS, write_tokenizer
from tests.support.site import SMOL

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"city": "Zürich</s>"}'}}


@pytest.fixture(scope="module")
def tiny_tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def real_tokenizer():
    return Tokenizer(resolve_model_directory(SMOL, MODEL_PATTERNS))


def encode_chat(tokenizer, *messages, **options):
    return tokenizer.encode(tokenizer.render_chat(list(messages), options), rendered=True)


def decode_text(tokenizer, token_ids):
    return tokenizer.decode_tokens(token_ids).decode()


def find_special_tokens(tokenizer, token_ids):
    return [token_id for token_id in token_ids if not tokenizer.decode_token(token_id)]


def test_a_chat_is_encoded_as_transformers_does(real_tokenizer):
    messages = [{"role": "user", "content": " Hi\n\n🦉 12"}, {"role": "assistant", "content": "Yes"}]
    reference = AutoTokenizer.from_pretrained(SMOL)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_chat(real_tokenizer, *(Message(**message) for message in messages)) == expected


def test_there_is_exactly_one_bos_token(tiny_tokenizer):
    prompts = [
        encode_chat(tiny_tokenizer, Message("user", "Hi")),
        *(tiny_tokenizer.encode(text, rendered=False) for text in ("Hi", "<s>Hi")),
    ]
    assert [(tokens[0], tokens.count(1)) for tokens in prompts] == [(1, 1)] * 3


@given(st.lists(st.sampled_from([*MARKERS, "<|im_end|>", "<|im_start|>", "<", "s>", "{{ 1 }}", " ", "🦉", "\ufdd0"])))
def test_user_text_never_encodes_to_control_tokens(tiny_tokenizer, real_tokenizer, parts):
    for tokenizer in (tiny_tokenizer, real_tokenizer):
        plain_ids, token_ids = (encode_chat(tokenizer, Message("user", text)) for text in ("a", "".join(parts)))
        assert find_special_tokens(tokenizer, token_ids) == find_special_tokens(tokenizer, plain_ids)
        assert "".join(parts) in decode_text(tokenizer, token_ids)


def test_an_earlier_tool_calls_arguments_are_json_encoded_once(tiny_tokenizer, real_tokenizer):
    messages = Message("assistant", tool_calls=[CALL]), Message("tool", "sunny", tool_call_id="1")
    native, inlined = (decode_text(each, encode_chat(each, *messages)) for each in (tiny_tokenizer, real_tokenizer))
    assert 'assistant: look{"city": "Zürich</s>"}tool: sunny' in native
    assert '{"name": "look", "arguments": {"city": "Zürich</s>"}}' in inlined


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "alternate"),
        ("{{ messages.__class__.mro() }}", "unsafe"),
        ("", "no chat"),
    ],
)
def test_a_template_that_cannot_run_is_a_400(tmp_path, template, message):
    write_tokenizer(tmp_path, template)
    with pytest.raises(InvalidRequest, match=message):
        encode_chat(Tokenizer(tmp_path), Message("user", "Hi"))
