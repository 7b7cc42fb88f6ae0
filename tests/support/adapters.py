"""Random PEFT adapters."""

import copy

import peft
import torch

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_adapter(base, folder, method, seed=0, **settings):
    """Returns the adapted model."""
    torch.manual_seed(seed)
    if method == "lora":
        config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": LINEARS} | settings)
    else:
        config = peft.IA3Config(target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"])
    model = peft.get_peft_model(copy.deepcopy(base), config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "ia3_l" in name:
            parameter.normal_(*((0, 0.03) if method == "lora" else (1, 0.3)))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model
