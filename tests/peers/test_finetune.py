"""The fine-tuning example reads users' files, trains, and resumes exactly."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import texts
import torch
from safetensors.torch import load_file

from examples import finetune_gpt2 as example

TEXT = "Déjà vu.\nA second line.\n"


def run(*arguments, script=example.__file__):
    """Run the example as a script, with only `dualopt` of this checkout on the path.

    From the root, our `kernels` folder would shadow the package that the Trainer imports.
    """
    command = [sys.executable, script, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "dualopt").symlink_to(Path(__file__).parents[2] / "dualopt")
        env = os.environ | {"PYTHONPATH": folder}
        return subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=False)


def test_gpt2_in_our_layers_has_the_logits_of_transformers_and_learns():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(TEXT * 40, "utf-16")
        short = [Path(folder, "text"), "--steps", 4, "--block-size", 16, "--out", folder]
        result = run(
            *short, "--encoding", "utf-16", script=Path(example.__file__).with_name("train_gpt2.py")
        )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"logits of transformers: (\S+)", result.stdout)[1]) < 1e-3
    before, after = re.search(r"pretrained (\S+), fine-tuned (\S+)", result.stdout).groups()
    assert float(after) < 0.8 * float(before) and "4/4" in result.stderr


def test_a_resumed_run_ends_on_the_unbroken_runs_weights():
    # Not tmp_path, which pytest keeps: each checkpoint takes half a gigabyte.
    with tempfile.TemporaryDirectory() as folder:
        whole, resumed = Path(folder, "whole"), Path(folder, "resumed")
        short = ["--steps", 4, "--save-every", 2, "--batch-size", 1, "--block-size", 8]
        first = run(*short, "--out", whole)
        assert first.returncode == 0, first.stderr
        second = run(*short, "--out", resumed, "--resume", whole / "checkpoint-2")
        assert second.returncode == 0, second.stderr
        assert re.findall(r"step (\d)/4", second.stdout) == ["3", "4"]
        for result in (first, second):
            assert 2 < float(re.search(r"(\S+) bytes per parameter", result.stdout)[1]) <= 2.1

        halfway = load_file(whole / "checkpoint-2/model.safetensors")
        expected = load_file(whole / "checkpoint-4/model.safetensors")
        found = load_file(resumed / "checkpoint-4/model.safetensors")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert not any(torch.equal(halfway[name], expected[name]) for name in expected)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_the_option_gives_the_encoding_and_a_byte_order_mark_is_no_text(
    tmp_path, encoding, line_end
):
    path, text = tmp_path / "text", TEXT.replace("\n", line_end)
    path.write_bytes(f"\ufeff{text}".encode(encoding))
    assert texts.read_text(path, encoding) == TEXT
    path.write_bytes(text.encode(encoding))
    assert texts.read_text(path, encoding) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (TEXT.encode("cp1252"), "not utf-8 .*position 1.*--encoding"),
        (TEXT.encode("utf-16"), "not utf-8 .*--encoding utf-16"),
        ("no mark".encode("utf-16-le"), "NUL characters.*--encoding"),
    ],
)
def test_an_unusable_file_is_named_with_the_cause(tmp_path, data, message):
    path = tmp_path / "mine.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(example.InputError, match=message) as caught:
        texts.read_text(path)
    assert "mine.txt" in str(caught.value)


def test_the_shortest_text_has_one_block_to_train_on_and_one_to_hold_out():
    train, held_out = texts.split_blocks([0, 1, 2, 3, 4], 2)
    assert (train.tolist(), held_out.tolist()) == ([[0, 1]], [[2, 3]])
    with pytest.raises(example.InputError, match="too short: it has 3 tokens"):
        texts.split_blocks([0, 1, 2], 2)


def test_resuming_needs_a_whole_checkpoint_with_steps_left(tmp_path):
    checkpoint = tmp_path / "checkpoint-2"
    checkpoint.mkdir()
    with pytest.raises(example.InputError, match="no checkpoint"):
        example.find_checkpoint(tmp_path, 3)
    (checkpoint / "trainer_state.json").write_text('{"global_step": 2}')
    assert example.find_checkpoint(tmp_path, 3) == checkpoint
    with pytest.raises(example.InputError, match="--steps above 2"):
        example.find_checkpoint(tmp_path, 2)
