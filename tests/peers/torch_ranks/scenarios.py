"""The scenarios, with the choices for their arguments. Each also takes a path to save at."""

from functools import partial
from itertools import product

from tests.peers.torch_ranks import checkpoints, matrices, replicas, shards
from tests.peers.torch_ranks.runs import FORMATS, SHARDED

_RESHARDED = ["fsdp", "columns-aligned", "fsdp+columns"]
_SMALLEST = ["4bit", "4+8bit", "16bit"]
_FORMATS = [name for name in FORMATS if name not in _SMALLEST]
_CHANGES = ["4bit to 16bit", "16bit to 4+8bit"]

_SCENARIOS = [
    (replicas.ddp_has_the_bits_of_one_process_whatever_the_seeds, _FORMATS),
    (replicas.zero_resumes_to_the_bit, _FORMATS),
    (replicas.zero_takes_over_from_one_process, ["float32", "8bit"]),
    (replicas.a_clip_under_zero_is_global, replicas.ZERO_CASES),
    (replicas.sharded_over_may_name_a_group,),
    (shards.shards_have_the_bits_of_one_process, SHARDED, _FORMATS),
    (shards.shards_have_the_bits_of_one_process, ["columns-aligned"], _SMALLEST),
    (shards.norms_are_of_whole_tensors, ["fsdp", "hsdp", "columns"], shards.WITH_NORMS),
    (shards.any_box_is_stepped_and_reloaded, ["float32", "8bit", "stochastic", "4bit"]),
    (shards.every_rule_steps_and_reloads_shards, shards.KINDS),
    (shards.an_overflow_in_one_shard_skips_the_step_on_all_ranks,),
    (shards.one_rank_may_move_its_state,),
    (shards.partial_gradients_are_summed,),
    (shards.sharded_over_the_mesh_itself_is_refused,),
    (matrices.a_shaped_rule_sees_whole_tensors, ["fsdp", "hsdp"]),
    (matrices.each_matrix_is_worked_on_by_one_rank,),
    (matrices.shipped_rules_step_and_resume_shards, matrices.KINDS),
    (matrices.other_placements_are_refused,),
    (checkpoints.a_run_resumes_to_the_bit, _RESHARDED, ["8bit"], checkpoints.ROUTES),
    (checkpoints.a_run_resumes_to_the_bit, ["fsdp"], ["4+8bit"], checkpoints.ROUTES),
    (checkpoints.a_run_resumes_to_the_bit, ["hsdp"], _FORMATS, ["folder"]),
    (checkpoints.a_mix_of_rules_resumes_with_its_average,),
    (checkpoints.schedule_free_resumes_from_eval_mode,),
    (checkpoints.a_folder_loads_on_fewer_ranks_and_whole, _RESHARDED, ["8bit", "masters"]),
    (checkpoints.a_folder_loads_on_fewer_ranks_and_whole, _RESHARDED[:2], ["4bit"]),
    (checkpoints.a_folder_loads_into_any_format, ["fsdp"], _CHANGES),
    (checkpoints.master_weights_are_sharded_as_the_model_is, ["fsdp+columns"]),
    (checkpoints.a_whole_run_goes_on_in_shards, ["plain", "flat"], ["rows", "transposed"]),
    (checkpoints.codes_are_never_loaded_as_moments,),
    (checkpoints.a_full_state_dict_is_never_mixed_with_old_state,),
    (checkpoints.the_releases_codes_are_not_lost_in_a_broadcast,),
    (checkpoints.the_releases_codes_load_into_shards,),
]


def scenarios(ranks, everything):
    """Yield names and calls. Unless `everything`, two jobs take a scenario's cases in turns."""
    for scenario, *choices in _SCENARIOS:
        for case in product(*choices):
            turn = sum(list(own).index(chosen) for own, chosen in zip(choices, case, strict=True))
            if everything or not choices or (turn + ranks) % 2:
                yield "-".join([scenario.__name__, *case]), partial(scenario, *case)
