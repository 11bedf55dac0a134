"""Hugging Face folders and indexes, tensors of unknown dtypes, and buffers."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy

import dualopt
from dualopt import nn
from dualopt.checkpoint.listing import listing
from tests.bits import assert_same_bits

INDEX = "model.safetensors.index.json"
WEIGHTS = {"b": np.float32([1, 2]), "a": np.int64([[3]]), "c": np.float16([4, 5, 6])}
HOMES = {"b": "two.safetensors", "a": "one.safetensors", "c": "two.safetensors"}


def write_index(folder, homes=HOMES):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@pytest.fixture
def folder(tmp_path):
    (model := tmp_path / "model").mkdir()
    for shard in set(HOMES.values()):
        own = {name: WEIGHTS[name] for name in HOMES if HOMES[name] == shard}
        safetensors.numpy.save_file(own, model / shard)
    write_index(model)
    return model


def test_a_folder_and_its_index_give_the_tensors_in_the_indexs_order(folder):
    assert_same_bits(dualopt.load(folder), WEIGHTS)
    assert_same_bits(dualopt.load(str(folder / INDEX), return_numpy=True), WEIGHTS)
    assert isinstance(dualopt.load(folder)["a"], dualopt.Tensor)
    assert listing(folder).startswith("safetensors: 3 tensors, 22 bytes\nb  float32 [2]\n")


def test_a_folder_with_one_file_loads_unless_an_index_names_others(folder):
    safetensors.numpy.save_file({"a": WEIGHTS["b"]}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="has both"):
        dualopt.load(folder)
    write_index(folder, {"a": "model.safetensors"})
    assert_same_bits(dualopt.load(folder), {"a": WEIGHTS["b"]})
    (folder / INDEX).unlink()
    assert_same_bits(dualopt.load(folder), {"a": WEIGHTS["b"]})
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"It has 'one\.safetensors', 'two"):
        dualopt.load(folder)


def test_a_snapshot_of_the_hubs_cache_loads_through_its_links(folder, tmp_path):
    (snapshot := tmp_path / "snapshots" / "0a1b").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for at, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(at))
        (snapshot / file.name).symlink_to(f"../../blobs/{at}")
    (tmp_path / "latest").symlink_to(snapshot)
    for path in (snapshot, snapshot / INDEX, tmp_path / "latest"):
        assert_same_bits(dualopt.load(path), WEIGHTS)
    (tmp_path / "blobs").rename(folder / "blobs")
    (tmp_path / "blobs").symlink_to(folder / "blobs")
    with pytest.raises(ValueError, match="outside its folder"):
        dualopt.load(snapshot)


@pytest.mark.parametrize(
    "name", ["../one", "sub/../../one", "{root}/one", "..\\one", "C:one", "link", "door/one"]
)
@pytest.mark.host_only
def test_an_index_cannot_name_a_file_outside_its_folder(folder, tmp_path, name):
    (folder / "one.safetensors").rename(tmp_path / "one")
    (folder / "sub").mkdir()
    (folder / "link").symlink_to(tmp_path / "one")
    (folder / "door").symlink_to(tmp_path)
    write_index(folder, HOMES | {"a": name.format(root=tmp_path)})
    with pytest.raises(ValueError, match="side its folder"):
        dualopt.load(folder)


def test_the_index_decides_between_shards_and_what_it_omits_still_loads(folder):
    safetensors.numpy.save_file({"a": WEIGHTS["a"], "b": -WEIGHTS["b"]}, folder / HOMES["a"])
    write_index(folder, {name: HOMES[name] for name in "ba"})
    assert_same_bits(dualopt.load(folder), WEIGHTS)
    write_index(folder, {name: HOMES[name] for name in "ac"})
    with pytest.raises(ValueError, match="'b' is in both"):
        dualopt.load(folder)


def test_a_missing_or_damaged_shard_and_a_missing_tensor_are_named(folder):
    write_index(folder, HOMES | {"d": HOMES["a"]})
    with pytest.raises(ValueError, match=r"puts 'd' in 'one\.safetensors', which has no such"):
        dualopt.load(folder)
    (folder / HOMES["b"]).write_bytes((folder / HOMES["b"]).read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"^cannot load '[^']*two\.safetensors': it is cut short"):
        dualopt.load(folder)
    (folder / HOMES["b"]).unlink()
    with pytest.raises(FileNotFoundError, match="1 of its 2 shards cannot be found: 'two"):
        dualopt.load(folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"weight_map": {"a": "one', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no index of shards"),
        ('{"architectures": []}', "no index of shards"),
        ('{"weight_map": {}}', "no index of shards"),
        ('{"weight_map": {"a": 1}}', "gives 1 for 'a'"),
        ('{"weight_map": {"a": "x\\u0000"}}', "no file's name"),
        ('{"weight_map": {"a": "one", "a": "two"}}', "'a' is listed twice"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_index_says_what_is_wrong(folder, text, cause):
    (folder / INDEX).write_text(text)
    with pytest.raises(ValueError, match=f"{INDEX}.*{cause}"):
        dualopt.load(folder)


def test_a_checkpoint_may_be_named_like_an_index(tmp_path):
    dualopt.save({"epoch": 3}, tmp_path / INDEX)
    assert dualopt.load(tmp_path / INDEX) == {"epoch": 3}


def with_odd_tensor(path, code, offsets=(0, 3), data=b"abc"):
    header = {
        "weight": {"dtype": code, "shape": [6, 1], "data_offsets": offsets},
        "bias": {"dtype": "F32", "shape": [1], "data_offsets": [3, 7]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data + np.float32(2).tobytes())
    return path


@pytest.mark.parametrize("code", ["F4", "Q4_NEW"])  # the library knows only the first
def test_a_tensor_of_an_unknown_dtype_keeps_its_bytes_and_fails_where_it_is_used(tmp_path, code):
    path = with_odd_tensor(tmp_path / "odd", code)
    with pytest.warns(UserWarning, match=f"'weight' has an unknown dtype, '{code}'"):
        state = dualopt.load(path)
    assert state["bias"].tolist() == [2] and state["weight"].data.tobytes() == b"abc"
    assert f"weight  unknown {code} [6, 1]" in listing(path)
    layer = nn.Linear(6, 1)
    for use in (layer.set_state_dict, lambda state: dualopt.to_tensor(state["weight"])):
        with pytest.raises(ValueError, match=f"'weight' has the dtype '{code}'"):
            use(state)
    assert layer.bias.tolist() == [0]


@pytest.mark.parametrize(
    ("offsets", "data"), [((0, 4), b"abc"), ((1, 3), b"abc"), ((3, 0), b"abc"), ((0, 3), b"abcd")]
)
def test_an_unknown_dtype_does_not_hide_damage(tmp_path, offsets, data):
    with pytest.raises(ValueError, match="damaged"):
        dualopt.load(with_odd_tensor(tmp_path / "odd", "Q4_NEW", offsets, data))


def test_a_buffer_holds_checkpoints_one_after_another(tmp_path):
    buffer, saved = io.BytesIO(), [WEIGHTS, {"epoch": 3}, dualopt.ones([2])]
    for state in saved:
        dualopt.save(state, buffer)
    dualopt.save(WEIGHTS, tmp_path / "file")
    assert buffer.getvalue().startswith((tmp_path / "file").read_bytes())
    buffer.seek(0)
    assert_same_bits([dualopt.load(buffer) for _ in saved], saved)
    with pytest.raises(ValueError, match="from the buffer: it is cut short"):
        dualopt.load(buffer)
