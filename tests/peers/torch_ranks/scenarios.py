"""Every scenario by name. Each takes a path at which it may save."""

from functools import partial
from itertools import product

from tests.peers.torch_ranks import checkpoints, replicas, shards
from tests.peers.torch_ranks.runs import FORMATS, SHARDED


def _each(scenario, *choices):
    return {
        "-".join([scenario.__name__, *chosen]): partial(scenario, *chosen)
        for chosen in product(*choices)
    }


_RESHARDED = ["fsdp", "columns-aligned", "fsdp+columns"]

SCENARIOS = {
    **_each(replicas.ddp_has_the_bits_of_one_process_whatever_the_seeds, FORMATS),
    **_each(replicas.zero_resumes_to_the_bit, FORMATS),
    **_each(replicas.a_clip_under_zero_is_global, replicas.ZERO_CASES),
    **_each(replicas.sharded_over_may_name_a_group),
    **_each(shards.shards_have_the_bits_of_one_process, SHARDED, FORMATS),
    **_each(shards.norms_are_of_whole_tensors, ["fsdp", "hsdp", "columns"], shards.WITH_NORMS),
    **_each(shards.any_box_is_stepped_and_reloaded, ["float32", "8bit", "stochastic"]),
    **_each(shards.one_rank_may_move_its_state),
    **_each(shards.partial_gradients_are_summed),
    **_each(shards.sharded_over_the_mesh_itself_is_refused),
    **_each(checkpoints.a_run_resumes_to_the_bit, _RESHARDED, ["8bit"], checkpoints.ROUTES),
    **_each(checkpoints.a_run_resumes_to_the_bit, ["hsdp"], FORMATS, ["folder"]),
    **_each(checkpoints.a_folder_loads_on_fewer_ranks_and_whole, _RESHARDED, ["8bit", "masters"]),
    **_each(checkpoints.a_whole_run_goes_on_in_shards, ["plain", "flat"], ["rows", "transposed"]),
    **_each(checkpoints.codes_are_never_loaded_as_moments),
    **_each(checkpoints.the_releases_codes_load_into_shards),
}
