"""The Llama example agrees with transformers, learns, and samples alike in both modes."""

import json
import re
from pathlib import Path

import llama
import numpy as np
import pytest

import dualopt as do
from dualopt import jit
from tests.bits import assert_same_bits
from tests.peers.test_finetune import run

PROMPT, NEW = 5, 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (folder / "text").write_text("Déjà vu, and déjà lu. " * 40, "cp1252")
    result = run(
        *(folder, folder / "text", "--encoding", "cp1252", "--model", folder / "tied"),
        *("--steps", 40, "--lr", 0.02, "--block-size", 24, "--batch-size", 4, "--out", folder),
        *("--prompt", "Déjà vu", "--new-tokens", 9, "--samples", 1, "--top-k", 1),
        script=Path(__file__).with_name("small_llama.py"),
    )
    assert result.returncode == 0, result.stderr
    (folder / "printed").write_text(result.stdout, "utf-8")
    return folder


def test_the_script_compares_fine_tunes_and_continues_the_text(folder):
    printed = (folder / "printed").read_text("utf-8")
    assert float(re.search(r"logits of transformers: (\S+)", printed)[1]) < 1e-3
    before, after = re.search(r"pretrained (\S+), fine-tuned (\S+)", printed).groups()
    assert float(after) < 0.2 * float(before)
    assert "Déjà vu, and dé" in printed


@pytest.mark.parametrize("kind", ["tied", "untied"])
def test_the_logits_and_the_loss_are_those_of_transformers(folder, kind):
    model, expected = llama.pretrained(str(folder / kind)), np.load(folder / kind / "expected.npz")
    tokens = do.to_tensor(expected["tokens"])
    np.testing.assert_allclose(model(tokens).numpy(), expected["logits"], rtol=0, atol=1e-4)
    assert model.loss(tokens).item() == pytest.approx(expected["loss"], rel=1e-5)


def test_greedy_tokens_are_those_of_transformers_and_the_loop_stops_at_the_end(folder):
    model, expected = (
        llama.pretrained(str(folder / "untied")),
        np.load(folder / "untied/expected.npz"),
    )
    tokens, end = expected["tokens"], int(expected["end"])
    drawn, turns = jit.to_static(model.generate)(tokens[:, :PROMPT], NEW, end, top_k=1)
    assert (drawn.tolist(), turns.item()) == (tokens[:, PROMPT:].tolist(), NEW)
    drawn, turns = model.generate(do.to_tensor(tokens[:1, :PROMPT]), NEW, end, top_k=1)
    assert (drawn.tolist(), turns.item()) == (tokens[:1, PROMPT:].tolist(), 3)


def test_samples_are_the_same_eagerly_and_under_to_static(folder):
    model, prompt = llama.pretrained(str(folder / "untied")), do.to_tensor([[1] * PROMPT] * 2)
    found = []
    for generate in (model.generate, jit.to_static(model.generate)):
        do.seed(0)
        found.append([generate(prompt, NEW, 0, 20, 0.8) for _ in range(2)])
    assert_same_bits(*found)
    assert len({tuple(row) for drawn, _ in found[0] for row in drawn.tolist()}) == 4


def test_a_token_is_drawn_from_the_top_k_by_its_tempered_probability():
    do.seed(0)
    logits = do.to_tensor([[1.0, 3.0, 0.9, 2.0]]).expand([20000, 4])
    shares = np.bincount(llama.sample(logits, 3, 2.0).numpy()[:, 0], minlength=4) / 20000
    weights = np.exp(np.array([1.0, 3.0, -np.inf, 2.0]) / 2)
    assert shares[2] == 0 and shares == pytest.approx(weights / weights.sum(), abs=0.015)


def test_a_model_with_scaled_positions_is_refused(folder, tmp_path):
    settings = json.loads((folder / "tied/config.json").read_text("utf-8"))
    settings["rope_parameters"]["rope_type"] = "llama3"
    (tmp_path / "config.json").write_text(json.dumps(settings), "utf-8")
    with pytest.raises(ValueError, match=r"default rotary positions.*llama3"):
        llama.pretrained(str(tmp_path))
