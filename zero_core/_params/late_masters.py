"""A model that came from `sharded_init` is one that barely fits, so only what an optimizer trains gets a master."""

from collections.abc import Iterable

from torch import Tensor

from .param import PARAMS, ZeroParam


class LateMasters:
    """The 16-bit parameters of one model that go without a master for now, although they may have gradients."""

    def __init__(self) -> None:
        self.lacking: set[ZeroParam] = set()
        self.wanted: set[ZeroParam] = set()  # They get theirs at the next relayout.

    def want(self, params: Iterable[Tensor]) -> None:
        for zparam in (PARAMS.get(id(param)) for param in params) if self.lacking else ():
            if zparam in self.lacking and zparam.trainable:
                self.wanted.add(zparam)

    def grant(self, zparams: set[ZeroParam]) -> None:
        self.lacking -= zparams
        self.wanted -= zparams
