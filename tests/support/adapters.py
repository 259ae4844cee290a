"""Tiny PEFT models whose adapters change them."""

import torch
from tiny import tiny_model


def trained(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                parameter += torch.randn(parameter.shape, generator=generator) * 0.05
    return model.eval()


def adapted(family="llama", **options):
    import peft

    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    return trained(peft.get_peft_model(tiny_model(family), peft.LoraConfig(**options)))
