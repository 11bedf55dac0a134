"""Sorting a model's parameters into hidden matrices, embeddings, the head and the rest."""

import pytest

from dualopt import nn
from dualopt.optimizer.roles import sort_parameters


class Model(nn.Layer):
    def __init__(self, head=True):
        super().__init__()
        self.words, self.conv = nn.Embedding(11, 4), nn.Conv2D(2, 4, 3, bias_attr=False)
        self.experts, self.token = map(self.create_parameter, ([3, 4, 6], [1, 4]))
        self.norm = nn.LayerNorm([2, 4], bias_attr=False)
        self.blocks = nn.LayerList([nn.Linear(4, 4) for _ in range(2)])
        if head:
            self.out = nn.Linear(4, 11, bias_attr=False)


def roles(model, **arguments):
    parts = sort_parameters(model, **arguments)
    names = [name for part in parts for name, _ in part.named]
    assert sorted(names) == sorted(dict(model.named_parameters()))
    return {(p.role, *p.options.items()): {name for name, _ in p.named} for p in parts}


HIDDEN = {"conv.weight", "blocks.0.weight", "blocks.1.weight"}
OTHERS = {"experts", "token", "norm.weight", "blocks.0.bias", "blocks.1.bias"}
USUAL = {("hidden",): HIDDEN, ("embedding",): {"words.weight"}, ("other",): OTHERS}


def test_the_head_is_the_last_matrix_unless_its_shape_repeats():
    assert roles(Model()) == USUAL | {("head",): {"out.weight"}}
    assert roles(Model(head=False)) == USUAL
    assert roles(Model(), head=())["hidden",] == HIDDEN | {"out.weight"}


def test_a_tied_head_counts_as_its_embedding():
    model = Model()
    model.out.weight = model.words.weight
    assert roles(model) == roles(model, head="out") == USUAL


def test_a_head_is_named_by_its_layer_its_weight_or_a_path():
    model = Model()
    first = model.blocks[0]
    for name in (first, first.weight, "blocks.0", "*.0.weight", [first]):
        assert roles(model, head=name)["head",] == {"blocks.0.weight"}


def test_stacks_and_heads_get_parts_of_their_own():
    found = roles(Model(), stacked="experts", num_heads={"blocks.*": 2}, exclude="conv")
    assert found["hidden", ("stacked", True)] == {"experts"}
    assert found["hidden", ("num_heads", 2)] == {"blocks.0.weight", "blocks.1.weight"}
    assert "conv.weight" in found["other",]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"head": "lm_head"}, ValueError, "head: 'lm_head' names no parameter"),
        ({"exclude": [nn.ReLU()]}, ValueError, "exclude: the given ReLU names no parameter"),
        ({"stacked": ["experts", "words"]}, ValueError, "stacked applies only to hidden matrices"),
        ({"num_heads": 4}, TypeError, "num_heads must be a dict"),
        ({"num_heads": {"conv": 0}}, ValueError, "num_heads must be at least 1"),
    ],
)
def test_a_name_that_would_do_nothing_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        sort_parameters(Model(), **arguments)


def test_a_list_of_parameters_is_no_model():
    with pytest.raises(TypeError, match="model must be a layer, got list"):
        sort_parameters(Model().parameters())
