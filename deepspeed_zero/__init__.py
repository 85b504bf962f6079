"""DeepSpeed's data-parallel API over plain-zero.

Write `import deepspeed_zero as deepspeed`, or call `install()`, after which `import deepspeed` gives this package.
"""

from typing import Any

from . import _modules
from ._install import install

__all__ = ["install"]  # and DeepSpeed's names, which `_modules` lists

# The release of DeepSpeed whose API this is. Libraries choose their code paths by it.
__version__ = version = _modules.DEEPSPEED_VERSION
__version_major__, __version_minor__, __version_patch__ = map(int, _modules.DEEPSPEED_VERSION.split("."))
__git_hash__ = __git_branch__ = "plain-zero"
HAS_TRITON = False  # It is about DeepSpeed's inference kernels.

_modules.provide_submodules()


def __getattr__(name: str) -> Any:
    return _modules.look_up("", name)
