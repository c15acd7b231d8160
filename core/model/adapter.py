"""Where a model's tensors go in the files of PEFT and transformers, so that a server with neither can write those."""

from __future__ import annotations

import copy
import importlib
import logging
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta
from torch import Tensor, nn

from gradwire.core.model.layout import plain_name

log = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_WRAPPED = "base_model.model."  # what a PeftModel puts before the names of its base
_DECOMPOSING = re.compile(r'"init_lora_weights": "(pissa|olora|corda|loftq|lora_ga)')

Text = Annotated[str, Meta(max_length=4096)]


class Adapter(msgspec.Struct, frozen=True):
    config: Annotated[str, Meta(max_length=2**20)]  # the text of its file
    keys: dict[str, str]  # in its file, and the model's name for each
    prefix: Text  # of the names of the module that has it
    file_prefix: Text = ""  # that the file has in the place of that

    def has_decomposed(self, name: str) -> bool:
        """Whether making the adapter has taken a part out of that frozen weight, as PiSSA does."""
        return name.endswith(".base_layer.weight") and bool(_DECOMPOSING.search(self.config))

    def tensors(self, state: Mapping[str, Any], changing: list[str]) -> dict[str, Tensor]:
        """With whatever else training changes in its base, such as a norm that was unfrozen. PEFT loads those too."""
        own = set(self.keys.values())
        others = (name for name in changing if name not in own and name.startswith(self.prefix) and name in state)
        keys = {self.file_prefix + name.removeprefix(self.prefix): name for name in others} | self.keys
        return {key: state[name].detach().clone(memory_format=torch.contiguous_format) for key, name in keys.items()}


class Pretrained(msgspec.Struct, frozen=True):
    """The transformers model that a base was loaded as."""

    kind: Text  # the name of its class
    name: Text  # on a model hub, or a folder


def find_pretrained(model: nn.Module) -> Pretrained | None:
    found = _outermost(model, lambda module: _is_a(module, "PreTrainedModel"))
    if len(found) != 1 or not (name := getattr(found[0][1], "name_or_path", "")):
        return None
    kind = next(each for each in type(found[0][1]).__mro__ if each.__module__.startswith("transformers."))
    return Pretrained(kind.__name__, str(name))


def find_adapter(model: nn.Module) -> Adapter | None:
    found = _outermost(model, lambda module: _is_a(module, "PeftModel") or "_hf_peft_config_loaded" in vars(module))
    if not found:
        return None
    prefix, owner = found[0]
    is_wrapped = _is_a(owner, "PeftModel")
    active = owner.active_adapters if is_wrapped else owner.active_adapters()
    keys = _keys_of(owner, active[0]) if len(found) == len(active) == 1 else None
    if keys is None:
        log.warning("the run writes no adapter/, since the model has several adapters or one that PEFT computes")
        return None
    file_prefix = "" if is_wrapped else _WRAPPED
    named = {file_prefix + key: plain_name(prefix + name) for key, name in keys.items()}
    return Adapter(_config_text(owner.peft_config[active[0]], model), named, plain_name(prefix), file_prefix)


def _keys_of(owner: Any, adapter: str) -> dict[str, str] | None:
    """PEFT only renames the tensors that it is given. For prompt tuning it returns a copy of one."""
    state = owner.state_dict(keep_vars=True)
    named = {name: _Named.of(value, name) for name, value in state.items()}
    try:
        saved = importlib.import_module("peft").get_peft_model_state_dict(
            owner, named, adapter, save_embedding_layers=False
        )
    except (RuntimeError, NotImplementedError):  # it has tried to compute with them
        return None
    keys = {key: getattr(value, "name_in_model", None) or _twin_of(value, state) for key, value in saved.items()}
    return keys if all(keys.values()) else None


class _Named(Tensor):
    """It has no memory, so nothing is read or gathered for it."""

    name_in_model: str

    @classmethod
    def of(cls, value: Any, name: str) -> Any:
        named = torch.empty(getattr(value, "shape", ()), device="meta").as_subclass(cls)
        named.name_in_model = name
        return named


def _twin_of(value: Tensor, state: dict[str, Any]) -> str:
    trained = ((name, own) for name, own in state.items() if getattr(own, "requires_grad", False) and not value.is_meta)
    return next((name for name, own in trained if own.shape == value.shape and torch.equal(own, value.to(own))), "")


def _config_text(config: Any, model: nn.Module) -> str:
    config, pretrained = copy.copy(config), find_pretrained(model)
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or (pretrained.name if pretrained else None)
    needs_class = pretrained and config.task_type is None  # for AutoPeftModel
    mapping = {"base_model_class": pretrained.kind, "parent_library": "transformers"} if pretrained else None
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=mapping if needs_class else None)
        return Path(folder, CONFIG_FILE).read_text(encoding="utf-8")


def _is_a(module: nn.Module, kind: str) -> bool:
    """By name, so that neither library is imported for a model that does not use it."""
    return any(each.__name__ == kind for each in type(module).__mro__)


def _outermost(model: nn.Module, is_wanted: Callable[[nn.Module], bool], prefix: str = "") -> list[tuple[str, Any]]:
    if is_wanted(model):
        return [(prefix, model)]
    parts = model.named_children()
    return [found for name, part in parts for found in _outermost(part, is_wanted, f"{prefix}{name}.")]
