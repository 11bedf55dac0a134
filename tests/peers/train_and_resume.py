"""Train a tiny model to the end, and again from a checkpoint of its middle, in two frameworks.

Takes a folder to work in, and saves each run's last weights there.
"""

import sys
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import dualopt.torch

STEPS = 6
TOKENS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))
OPTIMIZERS = {
    "torch": torch.optim.AdamW,
    "AdamW": dualopt.torch.AdamW,
    "AdamW8bit": dualopt.torch.AdamW8bit,
}
OPTIONS = {"lr": 0.01, "eps": 1e-4}  # a key's bias has only rounding errors for a gradient


def new_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout))


def with_trainer(kind, folder, *, resume):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model := new_model(),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=(kind, OPTIONS),
    )
    trainer.train(f"{folder}/checkpoint-{STEPS // 2}" if resume else None)
    return model


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.model, self.kind = new_model(), kind

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        opt = self.kind(self.parameters(), **OPTIONS)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.01, STEPS)
        return [opt], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(kind, folder, *, resume):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(TOKENS, len(TOKENS) // (STEPS // 2))
    start = f"{folder}/epoch=0.ckpt" if resume else None
    trainer.fit(module := Module(kind), batches, ckpt_path=start, weights_only=True)
    return module.model


if __name__ == "__main__":
    root, ends = Path(sys.argv[1]), {"start": new_model().state_dict()}
    for framework, train in {"Trainer": with_trainer, "Lightning": with_lightning}.items():
        for name, kind in OPTIMIZERS.items():
            for resume in (False,) if name == "torch" else (False, True):
                model = train(kind, str(root / framework / name), resume=resume)
                ends[framework, name, resume] = model.state_dict()
    torch.save(ends, root / "ends.pt")
