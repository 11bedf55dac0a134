"""Hugging Face's Trainer and Lightning each train with our classes, and resume to the bit."""

from pathlib import Path

import torch

from tests.peers.test_finetune import run


def distance(weights, others):
    return torch.cat([(weights[name] - others[name]).flatten() for name in weights]).norm()


def test_both_frameworks_train_as_with_torchs_class_and_resume_exactly(tmp_path):
    done = run(tmp_path, script=Path(__file__).with_name("train_and_resume.py"))
    assert done.returncode == 0, done.stderr
    ends = torch.load(tmp_path / "ends.pt")
    for framework in ("Trainer", "Lightning"):
        wanted = ends[framework, "torch", False]
        for name, tolerance in {"AdamW": 1e-4, "AdamW8bit": 0.05}.items():
            got, resumed = ends[framework, name, False], ends[framework, name, True]
            assert distance(got, wanted) < tolerance * distance(ends["start"], wanted)
            torch.testing.assert_close(resumed, got, rtol=0, atol=0)
        assert distance(ends[framework, "AdamW8bit", False], ends[framework, "AdamW", False]) > 0
