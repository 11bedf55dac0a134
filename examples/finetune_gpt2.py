"""Fine-tune distilgpt2 on a text file, with Hugging Face's Trainer and 8-bit AdamW state.

Run it as `python examples/finetune_gpt2.py`. With `python -m`, the repository's `kernels` folder
would shadow Hugging Face's package of that name.
"""

import argparse
import statistics
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from command_line import chosen_text, make_folder, run, text_parser
from texts import InputError, split_blocks

import dualopt.torch

MODEL = "distilbert/distilgpt2"


def find_checkpoint(folder: Path, steps: int) -> Path:
    """Return the checkpoint that `folder` is, or else the newest one in it."""
    # The Trainer writes this file last, so a checkpoint that was cut short lacks it.
    name = "trainer_state.json"
    found = [*folder.glob(name), *folder.glob(f"checkpoint-*/{name}")]
    if not found:
        raise InputError(f"there is no checkpoint to resume from in {folder}")
    newest = max(found, key=lambda path: path.stat().st_mtime_ns)
    done = transformers.TrainerState.load_from_json(str(newest)).global_step
    if done >= steps:
        raise InputError(f"{newest.parent} is at step {done} already: give --steps above {done}")
    return newest.parent


def choose_optimizer(name: str, lr: float) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """Return the Trainer's `optimizer_cls_and_kwargs`."""
    if name == "dualopt":
        return dualopt.torch.AdamW8bit, {"lr": lr}
    if name == "torch":
        return torch.optim.AdamW, {"lr": lr, "fused": True}
    try:
        return import_module("bitsandbytes.optim").AdamW8bit, {"lr": lr}
    except ModuleNotFoundError:
        raise InputError("--optimizer bitsandbytes needs: pip install bitsandbytes") from None


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Return the size of the state's tensors, counting a shared one once."""
    values = (value for entry in optimizer.state.values() for value in entry.values())
    return sum({v.data_ptr(): v.nbytes for v in values if torch.is_tensor(v)}.values())


class Meter(transformers.TrainerCallback):
    """Records each step's loss, and the time that the optimizer takes."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self._start = 0.0

    @staticmethod
    def _now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Start the clock."""
        self._start = self._now()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Stop the clock."""
        self.seconds.append(self._now() - self._start)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        """Keep and show a training loss."""
        if "loss" in logs:
            self.losses.append(logs["loss"])
            print(f"step {state.global_step}/{state.max_steps}: {logs['loss']:.4f}", flush=True)


def collate(blocks: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a batch. The model shifts the labels itself."""
    tokens = torch.stack(blocks)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def finetune(options: argparse.Namespace) -> None:
    """Train, save a checkpoint and print the figures."""
    text = chosen_text(options)
    out = options.out or Path("out", "finetune_gpt2", options.optimizer)
    checkpoint = None
    if options.resume:
        checkpoint = find_checkpoint(
            out if options.resume is True else options.resume, options.steps
        )
        print(f"resuming from {checkpoint}")
    optimizer = choose_optimizer(options.optimizer, options.lr)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    train, held_out = split_blocks(tokenizer(text, verbose=False).input_ids, options.block_size)
    make_folder(out)

    arguments = transformers.TrainingArguments(
        output_dir=str(out),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.lr,
        lr_scheduler_type="constant",  # so that a run can be resumed with more --steps
        weight_decay=0.01,
        save_steps=options.save_every or options.steps,
        logging_steps=1,
        prediction_loss_only=True,
        disable_tqdm=True,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    model, meter = transformers.AutoModelForCausalLM.from_pretrained(MODEL), Meter()
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=list(torch.tensor(train)),
        eval_dataset=list(torch.tensor(held_out)),
        processing_class=tokenizer,
        callbacks=[meter],
        optimizer_cls_and_kwargs=optimizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    after = trainer.evaluate()["eval_loss"]

    size, step = state_bytes(trainer.optimizer), 1000 * statistics.median(meter.seconds)
    print(f"optimizer: {options.optimizer} {optimizer[0].__name__}")
    print(f"training loss: first {meter.losses[0]:.4f}, last {meter.losses[-1]:.4f}")
    print(f"held-out loss: pretrained {before:.4f}, fine-tuned {after:.4f}")
    print(f"optimizer time: {step:.1f} ms per step, the median of {len(meter.seconds)}")
    print(f"state: {size / 1e6:.1f} MB, {size / model.num_parameters():.2f} bytes per parameter")
    print(f"checkpoint: {out / f'checkpoint-{options.steps}'}")


def main() -> None:
    """Read the command line, and fine-tune."""
    parser = text_parser(__doc__)
    add = parser.add_argument
    add("--optimizer", choices=["dualopt", "torch", "bitsandbytes"], default="dualopt")
    add("--steps", type=int, default=24, help="in all, resumed ones included (default: 24)")
    add("--lr", type=float, default=5e-5, help="the learning rate (default: 5e-5)")
    add("--out", type=Path, help="for checkpoints (default: out/finetune_gpt2/OPTIMIZER)")
    add("--save-every", type=int, metavar="STEPS", help="default: only at the end")
    add(
        "--resume",
        nargs="?",
        type=Path,
        const=True,
        metavar="CHECKPOINT",
        help="go on from a checkpoint, at its learning rate (default: the newest in --out)",
    )
    run(finetune, parser, "save_every")


if __name__ == "__main__":
    main()
