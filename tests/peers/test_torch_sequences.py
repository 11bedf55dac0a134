"""Random sequences of steps, edits, moves, saves and loads end as they do in torch.optim."""

import copy
import pickle
import random

import pytest
import torch
from torch.utils._pytree import tree_map

import dualopt.torch as ours
from tests.peers.test_torch_adapters import (
    OPTIONS,
    assert_same_bits,
    parameters_of,
    through_a_file,
    train,
    weights,
)

SHAPES = [(3, 4, 2, 5), (6, 6), (7,), (), (0, 3)]
NUMBERS = {
    "lr": [0.0, 0.003, 0.02],
    "weight_decay": [0, 0.1],
    "momentum": [0, 0.5, 0.9],
    "dampening": [0, 0.3],
    "betas": [(0.5, 0.8), [0.8, 0.9]],
    "eps": [1e-3, 1e-2],
    "maximize": [False, True, 1],
    "decoupled_weight_decay": [False, True],
    "alpha": [0.5, 0.9],
    "rho": [0.5, 0.9],
    "etas": [(0.4, 1.1), [0.6, 1.3]],
}


class Run:
    """An optimizer and what a user may do to it. Equal seeds do the same to either library's."""

    def __init__(self, library, name, seed):
        self.kind, self.name, self.random = getattr(library, name), name, random.Random(seed)
        self.draws = torch.Generator().manual_seed(seed)
        first, *rest = (self.draw(shape).requires_grad_() for shape in SHAPES)
        options = self.random.choice([{}, *OPTIONS[name]])
        self.opt = self.kind([{"params": [first]}, {"params": rest}], 0.01, **options)
        self.opt.param_groups[1]["lr"] = torch.tensor(0.02, dtype=torch.float64)
        self.saved = None
        self.step(share=1)

    def draw(self, shape):
        return torch.randn(shape, generator=self.draws, dtype=torch.float64)

    def parameter(self):
        return self.random.choice(parameters_of(self.opt))

    def group(self):
        return self.random.choice(self.opt.param_groups)

    def accumulators(self):
        """Return the entry of one parameter, and the keys that both libraries keep in it."""
        entry = self.opt.state[self.parameter()]
        return entry, sorted(set(entry) - {"step", "note", "average"})

    def relaid(self, tensor):
        """Return a copy in another layout: permuted, with gaps, or at an odd offset."""
        tensor, order = tensor.detach(), self.random.sample(range(tensor.dim()), tensor.dim())
        return self.random.choice([
            torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype),
            tensor.new_empty((*tensor.shape, 2))[..., 1],
            tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape),
        ]).copy_(tensor)  # fmt: skip

    def step(self, share=0.8):
        for p in parameters_of(self.opt):
            gradient = self.draw(p.shape)
            gradient = self.relaid(gradient) if self.random.random() < 0.2 else gradient
            p.grad = gradient if self.random.random() < share else None
        self.opt.step()

    def edit_an_option(self):
        group, name = self.group(), self.random.choice(list(NUMBERS))
        value = copy.copy(self.random.choice(NUMBERS[name]))
        settled = {"RMSprop": "momentum", "AdamW": "decoupled_weight_decay"}.get(self.name)
        if name in group and name != settled and not group.get("nesterov"):
            group[name] = value

    def edit_the_rate_in_place(self):
        if torch.is_tensor((group := self.group())["lr"]):
            group["lr"].share_memory_().mul_(0.5)
        else:
            group["lr"] = torch.tensor(0.02, dtype=torch.float64)

    def edit_betas_in_place(self):
        if isinstance(betas := self.group().get("betas"), list):
            betas[0] *= 0.9

    def edit_state(self):
        entry, keys = self.accumulators()
        for key in keys:
            entry[key].mul_(0.5)

    def edit_a_count(self):
        if (entry := self.opt.state[self.parameter()]) and self.name != "SGD" and "step" in entry:
            entry["step"] = entry["step"] + 3

    def drop_state(self):
        p = self.parameter()
        if self.name != "Adagrad":  # torch makes its state only in the constructor
            self.random.choice([self.opt.state.clear, lambda: self.opt.state.pop(p, None)])()

    def keep_other_keys(self):
        self.step(share=1)  # torch takes any key for a sign that its own are there
        p = self.parameter()
        self.opt.state[p].update(average=p.detach().clone(), note=3)
        self.opt.state["calls"] = 5
        self.group().update(label="head", history={})

    def move_a_parameter(self):
        p = self.parameter()
        p.data = self.relaid(p)

    def transpose_in_place(self):
        if (p := parameters_of(self.opt)[1]).shape == (6, 6):
            p.data = p.data.t()

    def go_channels_last(self):
        if (p := self.parameter()).dim() == 4:
            p.data = p.data.to(memory_format=torch.channels_last)

    def move_state(self):
        entry, keys = self.accumulators()
        moves = random.Random(self.random.random())
        self.random, usual = moves, self.random  # the libraries may keep different numbers of keys
        for key in keys:
            if moves.random() < 0.5:
                entry[key].data = self.relaid(entry[key])
            else:
                entry[key] = self.relaid(entry[key])
        self.random = usual

    def share_memory(self):
        p = self.parameter().share_memory_()
        for value in self.opt.state[p].values():
            if torch.is_tensor(value):
                value.share_memory_()

    def add_a_group(self):
        if self.name != "Adagrad":
            self.opt.add_param_group({"params": [self.draw(5).requires_grad_()], "lr": 0.005})
            self.saved = None

    def swap_two_parameters(self):
        listed = self.opt.param_groups[1]["params"]
        listed[1], listed[2] = listed[2], listed[1]
        self.saved = None

    def save(self):
        self.saved = through_a_file(self.opt.state_dict())

    def load(self):
        self.opt.load_state_dict(copy.deepcopy(self.saved or self.opt.state_dict()))

    def resume_in_a_new_optimizer(self):
        saved = through_a_file(self.opt.state_dict())
        self.opt = self.kind([{"params": group["params"]} for group in self.opt.param_groups])
        self.opt.load_state_dict(saved)

    def go_on_in_a_copy(self):
        self.opt = self.random.choice([copy.deepcopy, unpickled])(self.opt)

    def outcome(self):
        entries = [self.opt.state.get(p, {}) for p in parameters_of(self.opt)]
        uncompared = {"step"} if self.name == "SGD" else set()
        return parameters_of(self.opt), [
            {k: torch.as_tensor(v).double() for k, v in entry.items() if k not in uncompared}
            for entry in entries
        ]


def unpickled(opt):
    return pickle.loads(pickle.dumps(opt))


HELPERS = {"draw", "parameter", "group", "accumulators", "relaid", "outcome"}
ACTIONS = [name for name in vars(Run) if not name.startswith("_") and name not in HELPERS]


def compare(name, seed):
    """Most actions come alone between two steps, so that noticing one cannot hide another."""
    runs, choices = (
        [Run(library, name, seed) for library in (ours, torch.optim)],
        random.Random(seed),
    )
    actions = []
    for action in choices.sample(ACTIONS * 2, 2 * len(ACTIONS)):
        actions += [action, "step"] if choices.random() < 0.8 else [action]
    for at, action in enumerate(actions):
        for run in runs:
            getattr(run, action)()
        if action != "step":
            continue
        torch.testing.assert_close(
            *(run.outcome() for run in runs),
            rtol=1e-5,  # torch keeps NAdam's and ASGD's scalars in float32
            atol=1e-7,
            msg=lambda text, done=actions[: at + 1]: f"after {done}: {text}",
        )


@pytest.mark.parametrize("name", OPTIONS)
def test_any_sequence_of_actions_gives_torchs_weights_and_state(name, pytestconfig):
    for seed in range(10 if pytestconfig.getoption("full_matrix") else 1):
        compare(name, 100 * list(OPTIONS).index(name) + seed)


STORAGE = {
    "8 bits": (torch.float32, {"optim_bits": 8}),
    "masters": (torch.bfloat16, {"optim_bits": 8, "multi_precision": True}),
    "stochastic": (torch.bfloat16, {"stochastic_rounding": True, "percentile_clipping": 50}),
}


def tensors_of(opt):
    return [*parameters_of(opt), *(t for entry in opt.state.values() for t in entry.values())]


def moved(opt, make):
    for tensor in tensors_of(opt):
        tensor.data = tensor.data.clone()
    return opt


def shared(opt, make):
    for tensor in tensors_of(opt):
        tensor.share_memory_()
    return opt


def resumed(opt, make, repack=lambda tensor: tensor):
    saved = through_a_file(opt.state_dict())
    saved["state"] = tree_map(repack, saved["state"])
    (opt := make(copy.deepcopy(parameters_of(opt)))).load_state_dict(saved)
    return opt


DETOURS = [
    moved,
    shared,
    resumed,
    lambda opt, make: resumed(opt, make, torch.Tensor.contiguous),  # as safetensors does
    lambda opt, make: unpickled(opt),
    lambda opt, make: copy.deepcopy(opt),
]


@pytest.mark.parametrize("storage", STORAGE)
def test_no_move_save_or_copy_changes_a_bit_of_a_run_in_a_narrow_format(storage):
    dtype, options = STORAGE[storage]

    def make(params):
        return ours.AdamW(params, 0.01, max_grad_norm=1.0, **options)

    opt, detours = make(weights(dtype)), random.Random(0).sample(DETOURS * 3, 3 * len(DETOURS))
    for step, detour in enumerate(detours):
        train(opt := detour(opt, make), [step])
    train(direct := make(weights(dtype)), range(len(detours)))
    assert_same_bits(parameters_of(opt), parameters_of(direct))
    assert_same_bits(opt.state_dict()["state"], direct.state_dict()["state"])
