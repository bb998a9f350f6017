"""The connector's own keys in `kv_connector_extra_config`. Where NixlConnector has the same, the name is its."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvferry import _core
from kvferry.errors import InvalidArgumentError


@dataclass(frozen=True)
class Settings:
    bidirectional_kv_xfer: bool = False
    decoder_kv_blocks_ttl: float | str = 480
    kv_recompute_threshold: int = 64
    held_fraction: float = 0.5
    transfer_mode: str = "pull"

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Settings":
        return cls(**{name: value for name, value in options.items() if name in _NAMES})

    def __post_init__(self) -> None:
        if type(self.bidirectional_kv_xfer) is not bool:
            raise InvalidArgumentError("bidirectional_kv_xfer must be true or false")
        if type(self.decoder_kv_blocks_ttl) not in (int, float, str) or self.held_seconds <= 0:
            raise InvalidArgumentError('decoder_kv_blocks_ttl must be a positive duration, such as 480 or "30s"')
        if type(self.kv_recompute_threshold) is not int or self.kv_recompute_threshold < 0:
            raise InvalidArgumentError("kv_recompute_threshold must be a number of tokens")
        if type(self.held_fraction) not in (int, float) or not 0 <= self.held_fraction <= 1:
            raise InvalidArgumentError("held_fraction must be from 0 to 1")
        if self.transfer_mode not in ("pull", "push"):
            raise InvalidArgumentError('transfer_mode must be "pull" or "push"')

    @property
    def held_seconds(self) -> float:
        return _core.to_seconds(self.decoder_kv_blocks_ttl)


_NAMES = frozenset(setting.name for setting in dataclasses.fields(Settings))


def transceiver_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "revision" and name not in _NAMES}
