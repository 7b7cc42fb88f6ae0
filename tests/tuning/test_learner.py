import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.tuning import padded
from submeter.tuning.examples import Transcript
from submeter.tuning.job import Job
from submeter.tuning.learner import Learner
from submeter.tuning.packing import MAX_TREE_TOKENS, packs
from tests.support.models import tiny_model
from tests.support.tuning import chat, pairs, spec_for

FAMILIES = {
    "Llama": {"tie_word_embeddings": True, "attention_dropout": 0.5},
    "Mistral": {"sliding_window": 9},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "Qwen3": {"head_dim": 16},
}
ROWS = [*pairs(26), *pairs(3), chat("Hi", "One"), chat("Hi", "One", "More", "Two"), chat("Go on", "and on " * 50)]


def compare(model, folder, method, precision, **limits):
    """The loss and gradients of ours, and of a padded batch through the files that ours exports."""
    job = Job.read(spec_for(model, folder, ROWS, method=method, precision=precision))
    learner, batch = Learner(job), job.training + job.validation
    vars(learner).update(limits)
    for weight in learner.weights.values():  # A new LoRA is zero, which would hide half of the gradients.
        weight.detach().add_(torch.randn_like(weight), alpha=0.02)
    learner.export(folder)
    ours = learner.learn(batch).metrics()
    assert learner.evaluate(batch).metrics().loss == pytest.approx(ours.loss, rel=1e-3)

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    plain, inputs = PeftModel.from_pretrained(base, folder, is_trainable=True).eval(), padded(batch)
    output, labels = plain(**inputs), inputs["labels"][:, 1:]
    output.loss.backward()
    accuracy = (output.logits[:, :-1].argmax(-1) == labels)[labels >= 0].float().mean().item()
    gradients = [
        torch.cat([weights[name].grad.flatten() for name in learner.weights])
        for weights in (learner.weights, dict(plain.named_parameters()))
    ]
    return ours, output.loss.item(), accuracy, ((gradients[0] - gradients[1]).norm() / gradients[1].norm()).item()


@pytest.mark.parametrize("method", ["lora", "t-few"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("limits", [{}, {"branch_tokens": 40, "kept_tokens": 50}], ids=["roomy", "cramped"])
def test_the_loss_and_gradients_are_those_of_a_padded_batch(tmp_path, family, method, limits):
    tiny_model(tmp_path / "model", family, **FAMILIES[family])
    ours, loss, accuracy, gradient_error = compare(tmp_path / "model", tmp_path, method, "exact", **limits)
    assert (ours.loss, ours.accuracy) == pytest.approx((loss, accuracy), rel=1e-5)
    assert gradient_error < 1e-4


def test_attention_never_uses_cudnn_even_when_it_is_recomputed(tiny, tmp_path):
    job = Job.read(spec_for(tiny, tmp_path, ROWS, precision="bfloat16"))
    learner, cudnn_flags = Learner(job), []
    learner.kept_tokens = 0
    attention = learner.model.get_base_model().model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled()))
    learner.learn(job.training[:1])
    assert cudnn_flags == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("method", ["lora", "t-few"])
def test_the_default_precision_is_close(tiny, tmp_path, method):
    ours, loss, _, gradient_error = compare(tiny, tmp_path, method, "auto", kept_tokens=400)
    assert ours.loss == pytest.approx(loss, rel=5e-3)
    assert gradient_error < 0.05


def example(tokens):
    return [Transcript(np.array(tokens, np.int32), np.arange(len(tokens)) > 0)]


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=8), min_size=1), st.integers(1, 40))
def test_each_target_sees_exactly_its_own_past(texts, branch_tokens):
    seen = []
    for pack in packs(list(map(example, texts)), branch_tokens):
        visible = pack.visible(100)
        pasts = [tuple(pack.tokens[row]) for row in visible]
        assert len(set(pasts)) == len(pasts) <= branch_tokens + 7
        assert pack.positions.tolist() == [len(past) - 1 for past in pasts]
        seen += [[*pasts[row], target] for row, target in zip(pack.rows, pack.targets, strict=True)]
    assert sorted(seen) == sorted(text[:end] for text in texts for end in range(2, len(text) + 1))


@pytest.mark.parametrize(("opening", "sizes"), [(2000, [2008]), (MAX_TREE_TOKENS, [MAX_TREE_TOKENS + 1] * 8)])
def test_a_long_opening_is_shared_while_its_mask_is_small(opening, sizes):
    assert [len(pack.tokens) for pack in packs([example([0] * opening + [n, 0]) for n in range(8)])] == sizes
