"""Build two small Llamas with transformers, note what they give, and run the example on one.

Its arguments are a folder, and then those of the example.
"""

import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "rope_theta": 500.0,
}


def build(folder, shard_size, **options):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options)).eval()
    prompt = torch.randint(256, (2, 5))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
        free = model.generate(prompt, max_new_tokens=3, do_sample=False)
        end = free[0, -1].item()  # so that one row ends early
        greedy = model.generate(
            prompt, max_new_tokens=8, do_sample=False, eos_token_id=end, pad_token_id=end
        )
        output = model(greedy, labels=greedy)
    model.save_pretrained(folder, max_shard_size=shard_size)
    np.savez(folder / "expected", tokens=greedy, end=end, logits=output.logits, loss=output.loss)


def save_tokenizer(folder):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token="~")
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    root = Path(sys.argv.pop(1))
    build(root / "tied", "1GB", tie_word_embeddings=True)
    build(root / "untied", "20KB", tie_word_embeddings=False, head_dim=8)
    save_tokenizer(root / "tied")
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    import train_llama

    train_llama.main()
