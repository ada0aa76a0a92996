"""The jobs of trainers.py: real trainers, with nothing but a golden around them."""

import json
import os
import tempfile
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from pytest_msprobe import NumericalMismatch

JOBS = json.loads(os.environ.get("BENCHMARK_JOBS", "[]"))
STEPS = 4


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    return transformers.LlamaForCausalLM(config)


def counting(rows):
    return (torch.randint(64, (rows, 1)) + torch.arange(12)) % 64


def with_trainer(change, half, watch, folder):
    """LoRA under the Trainer of transformers, which makes the optimizer and the schedule itself."""
    lora = peft.LoraConfig(
        r=4,
        lora_alpha=16 if change == "alpha" else 8,
        lora_dropout=0.2 if change == "dropout" else 0.1,
        target_modules=["q_proj", "v_proj"],
    )
    model = peft.get_peft_model(language_model(), lora)
    changes = {
        "lr": {"learning_rate": 1.1e-2},
        "schedule": {"lr_scheduler_type": "cosine"},
        "clipping": {"max_grad_norm": 0.025},
        "accumulation": {"gradient_accumulation_steps": 3},
        "decay": {"weight_decay": 0.02},
        "eps": {"adam_epsilon": 1e-6},
        "optimizer": {"optim": "adafactor"},
        "logging": {"logging_strategy": "steps", "logging_steps": 1},
    }
    settings = {
        "learning_rate": 1e-2,
        "weight_decay": 0.01,
        "max_grad_norm": 0.05,
        "gradient_accumulation_steps": 2,
        "logging_strategy": "no",
    }
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        bf16=half,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings | changes.get(change, {}),
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in counting(96)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    with watch(model):
        trainer.train()
    return model


class Classifier(lightning.LightningModule):
    def __init__(self, change):
        super().__init__()
        self.change = change
        dropout = nn.Dropout(0.2 if change == "dropout" else 0.1)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), dropout, nn.Linear(32, 3))

    def training_step(self, batch, number):
        smoothing = 0.1 if self.change == "smoothing" else 0.0
        loss = F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=smoothing)
        if self.change == "logging":
            self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = optimizer_for(self, self.change)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        interval = "epoch" if self.change == "schedule" else "step"
        return [optimizer], [{"scheduler": schedule, "interval": interval}]


def optimizer_for(model, change):
    kind = torch.optim.RAdam if change == "optimizer" else torch.optim.AdamW
    return kind(
        model.parameters(),
        1.1e-2 if change == "lr" else 1e-2,
        eps=1e-6 if change == "eps" else 1e-8,
        weight_decay=0.02 if change == "decay" else 0.01,
    )


def with_lightning(change, half, watch, folder):
    model, features = Classifier(change), torch.randn(320, 8)
    rows = torch.utils.data.TensorDataset(features, features[:, :3].argmax(1))
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_steps=STEPS,
        accumulate_grad_batches=3 if change == "accumulation" else 2,
        gradient_clip_val=0.25 if change == "clipping" else 0.5,
        precision="bf16-mixed" if half else "32-true",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with watch(model):
        trainer.fit(model, torch.utils.data.DataLoader(rows, 16, shuffle=True))
    return model


def with_accelerate(change, half, watch, folder):
    accumulation = 3 if change == "accumulation" else 2
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision="bf16" if half else "no", gradient_accumulation_steps=accumulation
    )
    model = language_model()
    optimizer = optimizer_for(model, change)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 44 if change == "schedule" else 40)
    loader = torch.utils.data.DataLoader(counting(8 * STEPS), 4)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    with watch(model):
        for ids in loader:
            with accelerator.accumulate(model):
                loss = model(ids, labels=ids).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.25 if change == "clipping" else 0.5)
                optimizer.step()
                schedule.step()
                if change != "zero_grad":
                    optimizer.zero_grad()
                if change == "logging":
                    accelerator.gather(loss.detach()).mean().item()
    return model


TRAINERS = {"trainer": with_trainer, "lightning": with_lightning, "accelerate": with_accelerate}


def train(trainer, precision, change, watch, folder):
    """The parameters that it ends with."""
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    transformers.set_seed(0)
    model = TRAINERS[trainer](change, precision == "bfloat16", watch, folder)
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).double()


@cache
def unwatched(trainer, precision, change):
    with tempfile.TemporaryDirectory() as folder:
        return train(trainer, precision, change, lambda _: nullcontext(), folder)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", JOBS)
def test_trainer(msprobe, job, tmp_path):
    trainer, precision, watched, change = job.split("-")
    checks = []

    def watch(model):
        checks.append(msprobe.golden(model, steps=None if watched == "all" else 0))
        return checks[0]

    with suppress(NumericalMismatch):
        train(trainer, precision, change, watch, tmp_path)
    old, new = (unwatched(trainer, precision, own) for own in ("none", change))
    culprit, moved = next(iter(checks[0].report.faults()), None), float((new - old).norm() / old.norm())
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as results:
        print(json.dumps({"job": job, "culprit": culprit, "moved": moved}), file=results)
