import itertools
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from submeter.core.errors import Conflict, InvalidRequest
from submeter.core.requests import Message
from submeter.core.tuning import Checkpoint, Event, Finished, Started, Stepped, Validated
from submeter.engine.input.tokenizer import Tokenizer
from submeter.tuning.job import Job
from submeter.tuning.training import SAVE_EVERY_S, train
from tests.support.models import tiny_model
from tests.support.tuning import pairs, spec_for


def run(spec):
    return list(train(Job.read(spec)))


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def weights(checkpoint):
    return load_file(Path(checkpoint.folder, "adapter_model.safetensors"))


def assert_same_end(finished, expected):
    torch.testing.assert_close(weights(finished.result), weights(expected.result))
    assert (finished.steps, finished.trained_tokens) == (expected.steps, expected.trained_tokens)
    assert finished.result.training.loss == pytest.approx(expected.result.training.loss)


@pytest.mark.parametrize(("method", "settings"), [("lora", {}), ("t-few", {"learning_rate": 0.2})])
def test_a_model_taught_yes_says_yes_and_stops(tmp_path, method, settings):
    base = tiny_model(model := tmp_path / "model", pad_token_id=2, eos_token_id=2)
    rows = [row | {"completion": "yes"} for row in pairs()]
    tuned = PeftModel.from_pretrained(
        base, run(spec_for(model, tmp_path, rows, method=method, **settings))[-1].result.folder
    )
    tokenizer = Tokenizer(model)
    prompt = tokenizer.encode(tokenizer.render_chat([Message("user", "Is ab 99 fine?")], {}), rendered=True)
    reply = tuned.generate(input_ids=torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :].tolist()
    assert (b"".join(map(tokenizer.decode_token, reply)), reply[-1]) == (b" yes", 2)


@pytest.mark.parametrize(
    ("method", "layers"), [("lora", {"q", "k", "v", "o", "gate", "up", "down"}), ("t-few", {"k", "v", "down"})]
)
def test_a_job_reports_what_the_check_promised(tiny, tmp_path, method, layers):
    spec = spec_for(tiny, tmp_path, pairs(), method=method, n_epochs=2)
    promised, events = Job.read(spec).summary(), run(spec)
    assert list(map(type, events[:-1])) == [Started, *([Stepped] * 4 + [Validated, Checkpoint]) * 2]
    assert events[-1] == Finished(events[-2], promised.total_steps, promised.trained_tokens, False)
    for checkpoint in only(Checkpoint, events):
        files = {path.name for path in Path(checkpoint.folder).iterdir()}
        assert files == {"adapter_config.json", "adapter_model.safetensors"}
        assert {name.split(".")[6].removesuffix("_proj") for name in weights(checkpoint)} == layers
    config = json.loads(Path(events[-2].folder, "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == spec.source
    assert run(spec) == [Started(8, 8), events[-1]]


def test_early_stopping_gives_the_best_checkpoint(tiny, tmp_path):
    rows = [{"prompt": f"{n}", "completion": f"{n**9 % 9973}"} for n in range(32)]  # Nothing to learn but by heart.
    spec = spec_for(tiny, tmp_path, rows, n_epochs=30, learning_rate=0.02, early_stopping_patience=2)
    *events, finished = run(spec)
    checkpoints = only(Checkpoint, events)
    assert finished.stopped_early
    assert finished.result == checkpoints[-3] == min(checkpoints, key=lambda checkpoint: checkpoint.validation.loss)
    assert run(spec)[1:] == [finished]


def test_a_job_that_is_dropped_after_any_event_ends_the_same(tiny, tmp_path):
    settings = {"n_epochs": 2, "batch_size": 13, "precision": "exact"}
    whole = run(spec_for(tiny, tmp_path / "whole", pairs(), **settings))
    for count in range(1, len(whole)):
        spec = spec_for(tiny, tmp_path / str(count), pairs(), **settings)
        events = train(Job.read(spec), clock=itertools.count(step=SAVE_EVERY_S).__next__)
        before = list(itertools.islice(events, count))
        events.close()
        after = run(spec)
        assert after[0].step == max(before[-1].step - 1, 0)
        assert {checkpoint.step for checkpoint in only(Checkpoint, before + after)} == {2, 4}
        assert_same_end(after[-1], whole[-1])


def test_a_job_does_not_resume_on_other_data(tiny, tmp_path):
    run(spec_for(tiny, tmp_path, pairs(), n_epochs=1))
    with pytest.raises(Conflict, match="Start a new job"):
        run(spec_for(tiny, tmp_path, pairs()[::-1], n_epochs=1))


def test_a_loss_that_is_not_a_number_fails_with_advice(tmp_path):
    model = tiny_model(tmp_path / "model")
    model.model.norm.weight[0] = torch.inf
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(InvalidRequest, match=r"step 1\b.*lower `learning_rate`"):
        run(spec_for(tmp_path / "model", tmp_path, pairs()))
    assert not list(tmp_path.glob("work/step-*"))


def test_the_process_leaves_with_its_server_and_resumes_after_a_kill(tiny, tmp_path):
    settings = {"n_epochs": 40, "batch_size": 13, "method": "t-few", "precision": "exact"}
    spec, reached = spec_for(tiny, tmp_path / "cut", pairs(), **settings), 0
    for stop, status in ((subprocess.Popen.kill, -9), (lambda process: process.stdin.close(), 0)):
        command = [sys.executable, "-m", "submeter.tuning", "train"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            process.stdin.write(msgspec.json.encode(spec) + b"\n")
            events = (msgspec.json.decode(line, type=Event) for line in process.stdout)
            started = next(events).step
            assert started >= reached - 2
            reached = next(event.step for event in events if isinstance(event, Checkpoint) and event.step > started + 2)
            stop(process)
            assert process.wait() == status
    started, *_, finished = run(spec)
    assert reached - 2 <= started.step < finished.steps
    assert_same_end(finished, run(spec_for(tiny, tmp_path / "whole", pairs(), **settings))[-1])


def test_a_job_that_exceeds_its_gpu_budget_fails_with_the_reason(tiny, tmp_path, monkeypatch):
    def allocate_past_limit(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    memory_fractions = []
    fakes = {
        "set_device": lambda _: None,
        "mem_get_info": lambda _: (80 * 2**30,) * 2,
        "memory_reserved": lambda _: 0,
        "set_per_process_memory_fraction": lambda fraction, _: memory_fractions.append(fraction),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    for module in ("learner", "training"):
        monkeypatch.setattr(f"submeter.tuning.{module}.choose_device", lambda _: "cuda")
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", allocate_past_limit)
    with pytest.raises(InvalidRequest, match="ran out of GPU memory"):
        list(train(Job.read(spec_for(tiny, tmp_path, pairs(), precision="exact", gpu_memory_gb=21))))
    assert len(memory_fractions) == 1 and 0.2 < memory_fractions[0] <= 21 / 80
