"""Under DeepSpeed every framework saves the same tree, with its own entries in the client state."""

from typing import Any


def is_deepspeeds(tree: Any) -> bool:
    return isinstance(tree, dict) and tree.keys() == {"models", "optimizers", "extra", "deepspeed"}


def is_lightnings(tree: Any) -> bool:
    return isinstance(tree, dict) and "pytorch-lightning_version" in tree


def as_lightnings(shared: dict[str, Any]) -> dict[str, Any]:
    """What Lightning's Trainer had DeepSpeed save, as it would have saved it here. Anything else stays as it is."""
    tree = shared["state"]
    if not is_deepspeeds(tree) or not is_lightnings(tree["extra"]):
        return shared
    state = tree["extra"] | {"state_dict": tree["models"][0], "optimizer_states": tree["optimizers"]}
    if scaler := tree["deepspeed"]["loss_scaler"]:
        state["native_amp_scaling_state"] = scaler  # Lightning hands this key to any mixed-precision plugin.
    return {"state": state, "models": {"state_dict": shared["models"]["models/0"]}}
