"""An adapter as PEFT saves it, in a folder or on the Hub."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...config import read_json
from ..hub import ModelFolder
from .base_model import BaseModel, FittedAdapter
from .changes import read_changes
from .config import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, AdapterConfig


@dataclass(frozen=True)
class PeftAdapter:
    label: str  # what an error calls it
    config: AdapterConfig
    tensors: Mapping[str, Tensor]  # its own copies, so that its files may change
    scales: Mapping[str, float] = field(default_factory=dict)  # by module, where they outrank the config's

    def fit(self, base: BaseModel) -> FittedAdapter:
        with naming(self.label):
            fitted = base.fit(read_changes(self.tensors, self.config, self.scales), self.config)
            for name, change in (fitted.changes | fitted.tower_changes).items():
                if not all(tensor.is_floating_point() and tensor.isfinite().all() for tensor in change.tensors):
                    raise ValueError(f"Its tensors for `{name}` are not all finite floats. Use an earlier checkpoint.")
            return fitted


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{label} cannot be used. {error}") from None


def open_adapter(model_id: str | os.PathLike[str], **hub_options: Any) -> PeftAdapter:
    if not isinstance(model_id, str | os.PathLike):
        raise TypeError(f"An adapter must be a folder or a name on the Hub; got {type(model_id).__name__}.")
    return read_adapter(ModelFolder(model_id, [ADAPTER_CONFIG_FILE], **hub_options), model_id)


def read_adapter(folder: ModelFolder, model_id: str | os.PathLike[str]) -> PeftAdapter:
    if not (folder.path / ADAPTER_CONFIG_FILE).is_file():
        raise FileNotFoundError(f"`{model_id}` has no {ADAPTER_CONFIG_FILE}. Give the folder that PEFT saved.")
    label = f"The adapter in `{model_id}`"
    values = read_json(folder.path / ADAPTER_CONFIG_FILE)
    with naming(label):
        config = AdapterConfig.parse(values)

    folder.fetch([ADAPTER_WEIGHTS_FILE], shows_progress=True)
    path = folder.path / ADAPTER_WEIGHTS_FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"`{model_id}` has no {ADAPTER_WEIGHTS_FILE}. Only safetensors files are read: if it has an "
            "adapter_model.bin, load that with PEFT and save it again."
        )
    try:
        with safe_open(path, "pt") as file:
            return PeftAdapter(label, config, {key: file.get_tensor(key).clone() for key in file.keys()})  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Download or save the adapter again.") from None
