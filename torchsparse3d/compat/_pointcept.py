"""Renames the keys of Pointcept's `PT-v3m1`, or of a segmentor around it, to our model's."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._warn import warn

_RENAMED = {
    r"^(module\.|_orig_mod\.)*(backbone\.)?": "",
    r"^seg_head\.": "head.",
    r"^embedding\.stem\.conv\.": "stem.0.",
    r"^embedding\.stem\.norm\.": "stem.1.",
    r"^(enc|dec)\.\1(\d+)\.": r"\1.\2.",
    r"\.block(\d+)\.": r".blocks.\1.",
    r"\.down\.proj\.": ".down.0.",
    r"\.down\.norm\.0\.": ".down.2.",
    r"\.up\.proj\.": ".up.",
    r"\.up\.proj_skip\.": ".skip.",
    r"\.cpe\.0\.": ".conv.",
    r"\.cpe\.1\.": ".conv_proj.",
    r"\.cpe\.2\.": ".conv_norm.",
    r"\.(norm[12])\.0\.": r".\1.",
    r"\.(attn|mlp\.0)\.": ".",
}


def renamed(state_dict: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    if isinstance(state_dict.get("state_dict"), Mapping):  # a whole checkpoint
        state_dict = state_dict["state_dict"]
    state = {}
    for key, value in state_dict.items():
        if ".rpe." in key or ".norm." in key.partition(".norm1.0")[2]:
            raise ValueError(
                f"{key} comes from enable_rpe or pdnorm, which the model does not have"
            )
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        state[key] = value
    own_head = {key: value for key, value in model.state_dict().items() if key.startswith("head.")}
    if not own_head:
        return {key: value for key, value in state.items() if not key.startswith("head.")}
    if "head.weight" not in state:
        warn("the state dict is a backbone's, so the model's head keeps the weights that it has")
    return own_head | state
