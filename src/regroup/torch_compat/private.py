"""The private names of torch that regroup uses, by what is lost where a torch lacks one."""

import importlib
import os
import sys

# Functions that are looked for in stacks.
LOADER_WAIT = "_try_get_data"
LOADER_LOOP = "_worker_loop"
COALESCING = ("_coalescing_manager", "batch_isend_irecv")
LOADER_ITERATOR = "_MultiProcessingDataLoaderIter"
EXCEPTHOOK = "_distributed_excepthook"  # What `init_process_group` wraps around the script's.

_C10D = "torch.distributed.distributed_c10d"
_DISPATCH = "torch.utils._python_dispatch"
REGISTRIES = (
    *("pg_names", "pg_map", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"),
    "pg_coalesce_state",
)

# For each feature: what follows without it, and its names. A name is `module:path`, or `.attribute`
# of the object at hand.
FEATURES: dict[str, tuple[str, list[str]]] = {
    "groups": (
        "groups cannot be aborted, hangs are not explained, and restarts need new processes",
        [
            *(f"{_C10D}:_world.{registry}" for registry in (*REGISTRIES, "group_count")),
            f"{_C10D}:_World.default_pg.fget",
            f"{_C10D}:_new_process_group_helper",
            f"{_C10D}:_store_based_barrier",
            f"{_C10D}:_unregister_all_process_groups",
            f"{_C10D}:_abort_process_group",
            f"{_C10D}:_update_default_pg",
            f"{_C10D}:ProcessGroup._get_backend",
            f"{_C10D}:ProcessGroup._get_sequence_number_for_group",
        ],
    ),
    "recorder": (
        "a hang on Gloo is explained by stacks alone",
        ["torch:_C._distributed_c10d._dump_fr_trace_json"],
    ),
    "nccl": (
        "a hang on NCCL is not seen, and an abort can spoil what the script then saves",
        [".get_error", "._get_sequence_number_for_group"],
    ),
    "saving": (
        "torch.save is not refused after an abort of NCCL",
        ["torch:serialization._check_save_filelike"],
    ),
    "contexts": (
        "only the current CUDA device is waited for, and --standby-context has no effect",
        ["torch:_C._cuda_hasPrimaryContext", "torch:cuda._lazy_call"],
    ),
    "caches": (
        "a restartable function is restarted in a new process",
        ["torch:_C._clear_DTensor_sharding_propagator_cache"],
    ),
    "modes": (
        "a block such as `with torch.device(...)` can outlive a restart in place",
        [
            *("torch.overrides:_push_mode", "torch.overrides:_pop_mode"),
            "torch.overrides:_get_current_function_mode_stack",
            *(f"{_DISPATCH}:_push_mode", f"{_DISPATCH}:_pop_mode"),
            f"{_DISPATCH}:_get_current_dispatch_mode_stack",
            *("torch.utils._device:CURRENT_DEVICE", "torch:_GLOBAL_DEVICE_CONTEXT"),
            "torch:_C._dynamo.eval_frame.set_eval_frame",
        ],
    ),
    "saved-tensors": (
        "hooks for saved tensors can outlive a restart in place",
        [
            "torch:_C._autograd._top_saved_tensors_default_hooks",
            "torch:_C._autograd._pop_saved_tensors_default_hooks",
        ],
    ),
    "forks": (
        "a library that touches CUDA at import may go unnoticed",
        ["torch:cuda._is_in_bad_fork"],
    ),
    "teardown": ("a failed rank exits more slowly", ["torch.library:_del_library"]),
    "loaders": (
        "a restart in place waits for the loaders' workers",
        [
            "torch:_C._remove_worker_pids",
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
        ],
    ),
    "loader-stacks": (
        "a hang in a loader's worker is shown without that worker's stack",
        [
            f"torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.{LOADER_WAIT}",
            f"torch.utils.data._utils.worker:{LOADER_LOOP}",
        ],
    ),
    "loader-work": (
        "of ranks whose loaders are all as slow, one may be named a straggler",
        ["torch.utils.data.dataloader:_BaseDataLoaderIter"],
    ),
    "device-names": (
        "--nproc-per-node does not know the names of plug-in devices",
        ["torch:_C._get_privateuse1_backend_name"],
    ),
    "numa": (
        "--numa-binding has no effect",
        ["torch.numa.binding:_get_validated_logical_cpus_to_bind_to"],
    ),
    "ddp": (
        "each rank keeps all of DDP's state, and a resumed run may differ in its last bits",
        ["._comm_hooks", "._has_rebuilt_buckets"],
    ),
    "leftovers": (
        "a restore in place is slower",
        ["torch:Tensor._use_count", "torch:_C._storage_Use_Count"],
    ),
    "lazy-clones": (
        "a snapshot on a CPU stops training for its whole copy",
        ["torch:_lazy_clone", "torch:_C._storage_Use_Count"],
    ),
    "guards": ("snapshots of many tensors are slower", ["torch:_C._dynamo.guards.TensorGuards"]),
    "module-tree": (
        "each snapshot calls a module's state_dict, which is slower",
        [
            *("._parameters", "._buffers", "._modules", "._non_persistent_buffers_set"),
            *("._state_dict_hooks", "._state_dict_pre_hooks", "._save_to_state_dict"),
        ],
    ),
    "shards": ("snapshots of shards are slower", ["._local_tensor"]),
    "index": (
        "regroup can read its checkpoints, but torch's own tools cannot",
        ["torch.distributed.checkpoint.filesystem:_StorageInfo"],
    ),
}
_known: dict[str, bool] = {}


def missing(feature: str, thing: object = None) -> list[str]:
    return [name for name in FEATURES[feature][1] if not _exists(name, thing)]


def lacks(feature: str, thing: object = None) -> bool:
    """The first time that it is true, one rank of the node says so."""
    if feature not in _known:
        names = missing(feature, thing)
        _known[feature] = bool(names)
        # From a copy: the template would take a read for one of torch's, and start workers cold.
        if names and os.environ.copy().get("LOCAL_RANK", "0") == "0":
            name = names[0].rpartition(":")[2].lstrip(".")
            print(f"regroup: this torch has no {name}; {FEATURES[feature][0]}", file=sys.stderr)
    return _known[feature]


def _exists(name: str, thing: object) -> bool:
    module, _, path = name.rpartition(":")
    try:
        found = (sys.modules.get(module) or importlib.import_module(module)) if module else thing
        for step in filter(None, path.split(".")):
            found = getattr(found, step)
    except (ImportError, AttributeError):
        return False
    return True
