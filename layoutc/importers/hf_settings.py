"""The settings of a transformers config.json, in which a missing key takes the model's default and null does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layoutc.errors import SpecError
from layoutc.importers.values import whole_number
from layoutc.language import constructors as lc
from layoutc.language.nodes import Pattern
from layoutc.spec import scalars
from layoutc.spec.values import Place, Value

KEYS = (
    "attention_chunk_size",
    "attention_layers",
    "attention_type",
    "attention_types",
    "attention_window",
    "block_size",
    "blocksparse_block_size",
    "blocksparse_homo_head_pattern",
    "blocksparse_num_local_blocks",
    "blocksparse_vert_stride",
    "dense_attention_every_n_layers",
    "global_attn_every_n_layers",
    "is_causal",
    "is_decoder",
    "is_encoder_decoder",
    "layer_types",
    "local_attention",
    "max_window_layers",
    "model_type",
    "no_rope_layer_interval",
    "no_rope_layers",
    "num_attention_heads",
    "num_hidden_layers",
    "num_layers",
    "num_random_blocks",
    "per_layer_config",
    "sliding_window",
    "sliding_window_pattern",
    "text_config",
    "use_bidirectional_attention",
    "use_sliding_window",
    "window_size",
)
# Finding the cycle of the layers takes quadratic time.
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Settings:
    model_type: str
    entries: Mapping[str, Value]
    place: Place

    def get(self, key: str) -> Value | None:
        """None if the key is missing or null."""
        assert key in KEYS
        value = self.entries.get(key)
        return None if value is None or value.content is None else value

    def number(self, key: str, default: int, least: int = 1) -> int:
        assert key in KEYS
        return whole_number(self.entries[key], least) if key in self.entries else default

    def number_or_none(self, key: str, default: int | None, least: int = 1) -> int | None:
        if value := self.get(key):
            return whole_number(value, least)
        return None if key in self.entries else default

    def flag(self, key: str, default: bool) -> bool:
        return scalars.boolean(value) if (value := self.get(key)) else default

    def layers(self, default: int) -> range:
        count = self.number("num_hidden_layers", default)
        if count > MOST_LAYERS:
            raise self.error("num_hidden_layers", f"is over the limit of {MOST_LAYERS:,} layers")
        return range(count)

    def check_one_for_each_layer(self, key: str, listed: Sequence[object]) -> None:
        if len(listed) > MOST_LAYERS:
            raise self.error(key, f"lists more layers than the limit of {MOST_LAYERS:,}")
        if len(listed) != (count := len(self.layers(len(listed)))):
            raise self.error(key, f"lists {len(listed)} layers, but num_hidden_layers={count}")

    def error(self, key: str, problem: str, fix: str | None = None) -> SpecError:
        return (self.entries[key].place if key in self.entries else self.place).error(problem, fix)

    def no_pattern(self, reason: str) -> SpecError:
        return self.place.error(
            f"holds no sparse pattern: {reason}",
            "For full attention, the spec is `pattern: causal` or `pattern: full`.",
        )


def by_layer(patterns: Sequence[Pattern]) -> Pattern:
    """The shortest cycle that gives each layer its pattern. The model may end within a cycle, as Gemma 3 does."""
    names = [pattern.digest for pattern in patterns]
    length = next(length for length in range(1, len(names) + 1) if names[length:] == names[:-length])
    return lc.layers(patterns[:length]) if length > 1 else patterns[0]
