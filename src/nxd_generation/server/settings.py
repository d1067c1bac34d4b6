"""How the server behaves, apart from the model. It imports nothing heavy, so `--help` can show the defaults."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ServerSettings:
    served_model_name: str = ""
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 2 * 2**20
    max_n: int = 16
    max_queue: int = 256
    prefill_budget: int = 256
    drain_seconds: int = 60
    max_image_bytes: int = 48 * 2**20
    max_audio_bytes: int = 25 * 2**20
    max_audio_seconds: int = 3600
    request_log: str = "text"
    other_model_names: tuple[str, ...] = ()
    other_api_keys: tuple[str, ...] = field(default=(), repr=False)
    lora_folder: str | None = None

    @property
    def model_names(self) -> tuple[str, ...]:
        return (self.served_model_name, *self.other_model_names)
