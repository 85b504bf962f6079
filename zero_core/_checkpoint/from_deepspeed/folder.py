"""The files in the folder of one of DeepSpeed's tags.

mp_rank_00_model_states.pt                        the module, scheduler, counters and client state, below stage 3
zero_pp_rank_R_mp_rank_00_model_states.pt         the same at stage 3, for each rank R
[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt  rank R's masters and optimizer state, from stage 1 on
"""

import re
import zipfile
from pathlib import Path

from ..._base import progress
from ..._base.errors import ZeroError
from .. import format

_FILE = re.compile(r"(.*_)?mp_rank_\d+_(model|optim)_states\.pt|layer_\d+.*model_states\.pt")
_READABLE = re.compile(r"((?:bf16_)?zero_pp_rank_)?(?(1)\d+_)mp_rank_00_(model|optim)_states\.pt")
_OLD_SERIALISATION = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # how torch.save began before it wrote zip files
_CONVERT = "Load it under DeepSpeed, and save the whole model's state_dict() from there."
_OTHER_KINDS = {  # by a pattern for an entry of the folder
    "*expert*_states.pt": f"is of a model with DeepSpeed's MoE layers, which plain-zero lacks. {_CONVERT}",
    "layer_*model_states.pt": f"is of a pipeline-parallel run, which plain-zero cannot read. {_CONVERT}",
    "*mp_rank_01_*_states.pt": f"is of a tensor-parallel run, which plain-zero cannot read. {_CONVERT}",
    "zero/*/fp32.pt": "is a universal checkpoint. Load the one that it was made from, which fits any number of ranks.",
    "offloaded_tensors": (
        "has its masters and optimizer state in DeepSpeed's NVMe swap files, which plain-zero cannot read. Load it "
        "under DeepSpeed, and save the weights with save_16bit_model()."
    ),
}


def is_deepspeeds_file(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name))


def has_deepspeeds_files(folder: Path) -> bool:
    return any(map(is_deepspeeds_file, folder.glob("*_states.pt")))


class TagFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        for pattern, problem in _OTHER_KINDS.items():
            if found := next(path.glob(pattern), None):
                raise ZeroError(f"{path} (see {found.relative_to(path)}) {problem}")
        matches = sorted(filter(None, (_READABLE.fullmatch(file.name) for file in path.iterdir())), key=lambda m: m[0])
        self.files = [path / match[0] for match in matches]
        # For each kind of file, how its names begin.
        self._prefixes: dict[str, str] = {}
        for match in matches:
            if self._prefixes.setdefault(match[2], match[1] or "") != (match[1] or ""):
                first = next(other[0] for other in matches if other[2] == match[2])
                raise ZeroError(
                    f"{path} holds files from two of DeepSpeed's saves, such as {first} and {match[0]}. "
                    "Move those of the earlier one away."
                )

    @property
    def has_optimizer_files(self) -> bool:
        return "optim" in self._prefixes

    @property
    def has_model_file_for_each_rank(self) -> bool:
        return bool(self._prefixes.get("model"))

    def model_file(self, rank: int) -> Path:
        start = f"zero_pp_rank_{rank}_" if self.has_model_file_for_each_rank else ""
        return existing(self.path / f"{start}mp_rank_00_model_states.pt")

    def optimizer_file(self, rank: int) -> Path:
        start = self._prefixes.get("optim") or "zero_pp_rank_"
        return existing(self.path / f"{start}{rank}_mp_rank_00_optim_states.pt")


def existing(path: Path) -> Path:
    if not path.is_file():
        raise ZeroError(
            f"{path} is missing. Copy the whole checkpoint again, with the files of every machine that it was saved "
            "on, or use an earlier one."
        )
    return path


def verify(path: Path, contents: bool) -> None:
    """torch.save writes a zip file, which has a checksum for each tensor. torch.load does not look at them."""
    with path.open("rb") as file:
        if file.read(len(_OLD_SERIALISATION)) == _OLD_SERIALISATION:
            raise ZeroError(
                f"{path} is in torch's old format, as DeepSpeed's fast writer saves it, so a rank cannot read just its "
                "part. Where DeepSpeed is installed, rewrite each file with torch.save(torch.load(file), file)."
            )
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                # The checksum is 0 where torch.serialization.set_crc32_options has switched it off.
                if record.CRC and (contents or record.filename.endswith(".pkl")):
                    with archive.open(record) as stream:
                        while block := stream.read(2**22):
                            progress.advance(len(block))
    except Exception as error:  # What zipfile raises depends on where the damage is.
        raise format.corrupted(path, f"it is truncated or has changed since it was saved ({error})") from error
