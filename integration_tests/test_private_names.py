"""Without any one of torch's private names, gradkit warns once and is right, or refuses and names it."""

import json
import subprocess
import sys

import pytest
import torch

C10D, EVAL_FRAME = "torch.distributed.distributed_c10d", "torch._C._dynamo.eval_frame"
DTENSOR, MODULE = "torch.distributed.tensor.DTensor", "torch.nn.Module"
DDP, SCHEDULES = "torch.nn.parallel.DistributedDataParallel", "torch.distributed.pipelining.schedules"
FSDP = "sys.modules['torch.distributed.fsdp._fully_shard.{}']"

# An owner and its names, then the uses that are right without each of them, then those that are refused.
# `clip` and `step` run for every name.
CASES = [
    ("torch._C", "_dynamo", "compiled forms", ""),
    (
        EVAL_FRAME,
        "set_code_exec_strategy _FrameExecStrategy _FrameAction get_eval_frame_callback",
        "compiled",
        "",
    ),
    ("torch._C._dynamo.guards", "TensorGuards", "forms fused", ""),
    ("torch._guards", "CompileContext", "compiled", ""),
    (
        "torch._C",
        "_len_torch_dispatch_stack _get_dispatch_mode _TorchDispatchModeKey _functorch",
        "modes",
        "",
    ),
    ("torch", "_subclasses", "fake", ""),
    ("torch", "_foreach_clamp_min_ _foreach_clamp_max_ _assert_async", "loops", ""),
    ("torch", "_foreach_copy_", "loops", "bench"),
    ("torch", "_foreach_add_ _foreach_mul_ _foreach_norm _fused_adamw_", "", "bench"),
    ("torch.cuda", "_sleep", "", "bench"),
    ("torch.testing", "_internal", "", "bench"),
    ("torch.Tensor", "_values _indices", "", "sparse"),
    ("torch.autograd.profiler", "_is_profiler_enabled", "", ""),
    # Process groups.
    (C10D, "_get_default_store", "groups", ""),
    (C10D, "_new_process_group_helper", "", "groups"),
    (C10D, "_world", "", "groups bench"),
    (f"{C10D}._World", "pg_group_ranks", "", "groups"),
    (f"{C10D}._World", "tags_to_pg", "groups", ""),
    (f"{C10D}._World", "pg_map", "groups", "bench"),
    ("torch.distributed.ProcessGroup", "_get_backend _device_types", "groups", "bench"),
    ("torch._C._distributed_c10d.Backend", "_get_sequence_number_for_group", "groups", "bench"),
    ("torch._C._distributed_c10d.Backend.Options", "_timeout", "groups", ""),
    # DTensor and FSDP2.
    (DTENSOR, "_spec _local_tensor", "fsdp", ""),
    ("torch.distributed.tensor", "_dtensor_spec", "fsdp", "offloaded"),
    (DTENSOR, "__create_write_items__ __create_chunk_list__ __get_tensor_shard__", "", "codes"),
    ("torch.distributed._composable_state", "_module_state_mapping", "", "fsdp"),
    (FSDP.format("_fsdp_param") + ".FSDPParam", "sharded_param unsharded_param", "", "fsdp"),
    (FSDP.format("_fsdp_param_group") + ".FSDPParamGroup", "fsdp_params", "", "fsdp"),
    (FSDP.format("_fsdp_state") + ".FSDPState", "_fsdp_param_groups+_fsdp_param_group", "", "fsdp"),
    # Buffers.
    ("torch._C", "_current_graph_task_id _current_autograd_node _will_engine_execute_node", "fused", "step"),
    (
        "torch._C",
        "_storage_Use_Count _set_throw_on_mutable_data_ptr DisableTorchFunctionSubclass",
        "fused",
        "step",
    ),
    ("torch._C", "_storage_address", "large", ""),
    ("torch.autograd.Variable", "_execution_engine", "fused", "step"),
    ("torch.Tensor", "_post_accumulate_grad_hooks", "declared", "step"),
    ("torch.Tensor", "_base", "fused", "step"),
    ("torch.UntypedStorage", "_cdata", "fused", "step"),
    ("torch._ops.OpOverload", "_schema", "fused", "step"),
    ("torch.ops", "_c10d_functional", "fused", "step"),
    ("torch.ops.aten", "_unsafe_view _foreach_copy_", "fused", "step"),
    ("torch.ops.aten", "_foreach_norm _foreach_mul_ _foreach_div_ _foreach_zero_", "shortcuts", ""),
    ("torch.ops.aten", "_foreach_clamp_min_ _foreach_clamp_max_", "shortcuts", ""),
    ("torch.ops.aten", "_amp_foreach_non_finite_check_and_unscale_", "shortcuts", ""),
    ("torch.utils._foreach_utils", "_foreach_supported_types", "shortcuts", ""),
    (DDP, "_active_ddp_module", "fused", "step"),
    (DDP, "_use_python_reducer _delay_all_reduce_params _get_ddp_logging_data _comm_hooks", "", "ddp"),
    (DDP, "_build_params_for_reducer _build_debug_param_to_name_mapping _ddp_init_helper", "", "ddp"),
    (
        "torch.distributed.Reducer",
        "_remove_autograd_hooks _rebuild_buckets _check_reducer_finalized",
        "",
        "ddp",
    ),
    ("torch.distributed.Logger", "_set_comm_hook_name _set_static_graph", "", "ddp"),
    (f"{SCHEDULES}.ScheduleGPipe", "_step_microbatches _stage _has_backward _n_microbatches", "", "pipeline"),
    (f"{SCHEDULES}.ScheduleLoopedBFS", "_stages", "", "pipeline"),
    # Optimizers and checkpoints.
    ("torch.Tensor", "_version _is_view _make_wrapper_subclass", "", "step fused"),
    ("torch.optim.Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks", "fused", "step"),
    (
        "torch.optim.Optimizer",
        "_optimizer_state_dict_pre_hooks _optimizer_load_state_dict_post_hooks",
        "",
        "step",
    ),
    (
        "sys.modules['torch.optim.optimizer']",
        "_global_optimizer_pre_hooks _global_optimizer_post_hooks",
        "",
        "foreign",
    ),
    ("torch.optim.Optimizer", "_optimizer_state_dict_post_hooks", "", "step"),
    ("torch.optim.Optimizer", "_optimizer_load_state_dict_pre_hooks", "", "step"),
    ("torch._C", "_swap_tensor_impl", "", "foreign"),
    ("torch.utils", "_python_dispatch", "foreign", "trial"),
    (MODULE, "_parameters _modules", "checkpoint compiled", ""),
    (MODULE, "_buffers _load_from_state_dict _save_to_state_dict _state_dict_hooks", "checkpoint", ""),
    (
        MODULE,
        "_state_dict_pre_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks",
        "checkpoint",
        "",
    ),
    (MODULE, "_non_persistent_buffers_set", "averaged", ""),
    (
        "torch.distributed.checkpoint.state_dict",
        "_get_optim_state_dict _load_optim_state_dict",
        "",
        "exported",
    ),
]
QUICK = {"_get_default_store", "_world"}  # one that has a fallback, and one that has none


@pytest.fixture(scope="module")
def without():
    command = [sys.executable, "-m", "testing.hidden_names"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def ask(*case):
            print(json.dumps(case), file=server.stdin, flush=True)
            outcome = json.loads(server.stdout.readline())
            assert "crash" not in outcome, outcome["crash"]
            return outcome["refusals"], [each for each in outcome["warnings"] if "gradkit" in each]

        yield ask


def test_this_torch_has_every_name(without):
    uses = {use for _, _, right, refused in CASES for use in f"{right} {refused}".split()} - {"fake"}
    assert without("", [], sorted(uses)) == ({}, [])


@pytest.mark.slow
def test_no_name_depends_on_what_else_was_imported():
    script = (
        "import warnings, torch; warnings.filterwarnings('error', '.* has no '); "
        "import gradkit.step, gradkit.comm_hooks, gradkit.tools.bench.torch_private as bench; "
        "gradkit.grad_buffers.GradBuffers(torch.nn.Linear(1, 1)); bench.check_can_compare()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("owner", "names", "right", "refused"),
    [
        pytest.param(
            owner,
            name.split("+"),
            right.split(),
            refused.split(),
            id=f"{owner.split('.')[-1]}.{name}",
            marks=() if name in QUICK else pytest.mark.slow,
        )
        for owner, names, right, refused in CASES
        for name in names.split()
    ],
)
def test_without_a_name(without, owner, names, right, refused):
    refusals, warnings = without(owner, names, list(dict.fromkeys(["clip", "step", *right, *refused])))
    assert refusals.keys() == set(refused)
    assert refused or warnings
    assert len(warnings) == len(set(warnings))
    for message in [*refusals.values(), *warnings]:
        assert all(part in message for part in (names[-1], f"torch {torch.__version__}", "pip install"))
