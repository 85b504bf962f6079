"""`deepspeed.zero`. A parameter here always has its shape and gathers itself when it is used, so little is left."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from zero_core import ZeroConfig, adapter, sharded_init

from ._comm import init_distributed

__all__ = [
    "GatheredParameters", "Init", "ZeroParamStatus", "is_zero_param", "register_external_parameter",
    "unregister_external_parameter", "unwrap_model_for_generation",
]  # fmt: skip


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def is_zero_param(parameter: Any) -> bool:
    """Scripts ask this, or `hasattr(parameter, "ds_id")`, to learn whether they must gather it. They never must."""
    return False


class _SameAs:
    """An attribute of every parameter, which real DeepSpeed could still set on one."""

    def __init__(self, read: Callable[[Tensor], Any]) -> None:
        self._read = read

    def __get__(self, param: Tensor | None, cls: type) -> Any:
        return self if param is None else self._read(param)


def give_parameters_their_ds_sizes() -> None:
    """Some scripts read these two whenever the stage is 3, without a look at `ds_id`."""
    nn.Parameter.ds_shape = _SameAs(lambda param: param.shape)  # type: ignore[attr-defined]
    nn.Parameter.ds_numel = _SameAs(lambda param: param.numel())  # type: ignore[attr-defined]


def settings_for_building(config: Any) -> ZeroConfig:
    """From DeepSpeed's config, if there is one. `initialize` is the one to report what is wrong with that."""
    with contextlib.suppress(ValueError):
        if config is not None:
            return ZeroConfig(**adapter.deepspeed_files.read(config, quiet=True, script_stage=3))
    return ZeroConfig(stage=3)


class Init(contextlib.ContextDecorator):
    """`sharded_init`. The model keeps its dtype and device, and `initialize` casts and moves it."""

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        *args: Any,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        **options: Any,
    ) -> None:
        self._settings = None
        self._blocks: list[contextlib.AbstractContextManager] = []
        if not enabled:
            return
        init_distributed()
        give_parameters_their_ds_sizes()
        self._settings = settings_for_building(config_dict_or_path or config).replace(process_group=data_parallel_group)
        if module is not None:
            with self:
                for inner in module.modules():
                    for name, param in list(inner.named_parameters(recurse=False, remove_duplicate=False)):
                        inner.register_parameter(name, param)

    def __enter__(self) -> "Init":
        self._blocks.append(sharded_init(self._settings) if self._settings else contextlib.nullcontext())
        self._blocks[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._blocks.pop().__exit__(*error)


class GatheredParameters:
    """With `modifier_rank`, every rank leaves the block with that rank's values, so every rank must enter it."""

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [params] if params is None or isinstance(params, Tensor) else params
        self.params = list(dict.fromkeys(param for param in given if isinstance(param, Tensor))) if enabled else []
        self.modifier_rank = modifier_rank
        self._blocks: list[contextlib.AbstractContextManager] = []

    @contextlib.contextmanager
    def _block(self) -> Iterator[None]:
        with adapter.keeping_gathered(self.params):
            yield  # An error skips the broadcast: the other ranks may never come, and to wait would hide it.
            if self.modifier_rank is not None and self.params:
                label = f"the end of GatheredParameters(modifier_rank={self.modifier_rank})"
                adapter.broadcast_weights(self.params, self.modifier_rank, label)

    def __enter__(self) -> None:
        self._blocks.append(self._block())
        self._blocks[-1].__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._blocks.pop().__exit__(*error)


@contextlib.contextmanager
def unwrap_model_for_generation(model: Any) -> Iterator[Any]:
    """Keeps an engine's weights gathered."""
    with model.zero_engine.gathered():
        yield model


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Any module may use any parameter."""


unregister_external_parameter = register_external_parameter
