"""Refuses, by name and at import, a torch that lacks a private API that the modules beside this one use."""

import torch
import torch._dynamo.compiled_autograd
import torch.distributed

from .imports import require

NEEDED = """
_C.DisableTorchFunction _C.DisableTorchFunctionSubclass _C.DispatchKey.BackendSelect _C.DispatchKeySet _C.TensorBase
_C.StorageBase _C._AutoDispatchBelowADInplaceOrView _C._DisableAutocast _C._ExcludeDispatchKeyGuard
_C._are_functorch_transforms_active _functorch.pyfunctorch.temporarily_clear_interpreter_stack
_C._autograd._pop_saved_tensors_default_hooks _C._autograd._push_saved_tensors_default_hooks
_C._autograd._saved_tensors_hooks_is_enabled _C._autograd._top_saved_tensors_default_hooks _C._current_autograd_node
_C._current_graph_task_id _C._disabled_torch_function_impl _C._dispatch_keys _C._dispatch_keyset_full_after
_C._dynamo.eval_frame.set_code_exec_strategy _dynamo.types.FrameExecStrategy
_dynamo.compiled_autograd.compiled_autograd_enabled _dynamo.compiled_autograd.in_compiled_autograd_region
_C._is_any_autocast_enabled _C._is_torch_function_all_disabled _C._len_torch_dispatch_stack _C._nn.flatten_dense_tensors
_C._parse_dispatch_key _C._set_grad_enabled _C._storage_Use_Count _C._storage_address _foreach_add_
_C._get_obj_in_tls _C._is_cached_tensor _C._is_key_in_tls _dynamo.exc.unimplemented _dynamo.symbolic_convert.tls
nn.modules.module._global_module_registration_hooks nn.modules.module._global_parameter_registration_hooks
Tensor._grad Tensor._make_subclass Tensor._make_wrapper_subclass Tensor._use_count Tensor.grad_dtype
autograd.Variable._execution_engine.queue_callback autograd.profiler._is_profiler_enabled
distributed.ProcessGroup._get_backend distributed.ProcessGroup._start_coalescing distributed.ProcessGroup.shutdown
distributed._coalescing_manager distributed.distributed_c10d._process_group_name
distributed.distributed_c10d._world.pg_group_ranks distributed.distributed_c10d._world.pg_map
""".split()


def check() -> None:
    require(torch, NEEDED, "torch")
