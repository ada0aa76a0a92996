"""A golden check of a pretrained language model, forward and backward."""

import torch
from transformers import AutoModelForCausalLM


def test_distilgpt2(msprobe):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    with msprobe.golden(model):
        model(tokens, labels=tokens).loss.backward()
