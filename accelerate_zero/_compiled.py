"""`get_state_dict` names weights as the model did before `prepare` compiled it, which is what `save_pretrained` needs.

Under DDP its names have torch.compile's `_orig_mod.` in them, and scripts load them back into the compiled model.
"""

from typing import Any

from accelerate.utils import is_compiled_module
from torch import nn

_INNER = "_orig_mod."


def accept_plain_names(prepared: nn.Module) -> None:
    for module in filter(is_compiled_module, prepared.modules()):
        module.register_load_state_dict_pre_hook(_into_wrapper)


def _into_wrapper(module: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    for name in [name for name in state if name.startswith(prefix) and not name.startswith(prefix + _INNER)]:
        state[prefix + _INNER + name.removeprefix(prefix)] = state.pop(name)
