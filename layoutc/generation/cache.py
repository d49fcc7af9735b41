"""`KVCache`: attention over all the tokens so far, of which each KV head keeps only those that it will see again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from layoutc import limits
from layoutc.backends.availability import runs_kernels
from layoutc.backends.call import Arguments
from layoutc.generation.pool import Pool
from layoutc.generation.steps import Step, key_of_step, replay_of
from layoutc.language.inputs import refuse_inputs
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.capacity import layout_for, length_dependent_node
from layoutc.layout.request import checked_layer, not_a_pattern, whole_number
from layoutc.ops import checks
from layoutc.ops.attention import attend_or_replay, checked, with_natural_log
from layoutc.ops.fused_attention import attend
from layoutc.ops.score_mod import checked_score_mod
from layoutc.ops.tracing import is_traced
from layoutc.runtime.replay import Key
from layoutc.runtime.tables import is_capturing
from layoutc.schedule.policy import MOST_DECODING_QUERIES


class _Form(NamedTuple):
    """What every call must share with the first."""

    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


class KVCache:
    """The keys and values of one layer during generation. Slots are allocated once, at the first call.

    Args:
        pattern: one whose pairs depend neither on the length nor on inputs.
        max_tokens: the most tokens of a row, with any padding on its left.
        layer: which layer this is, for a pattern that has `layers`.
    """

    def __init__(self, pattern: Pattern, max_tokens: int, layer: int | None = None) -> None:
        if not isinstance(pattern, Pattern):
            raise not_a_pattern(pattern, "a Pattern")
        self._pattern = in_layer(pattern, checked_layer(pattern, layer))
        refuse_inputs(self._pattern, "a KVCache")
        if node := length_dependent_node(self._pattern):
            raise ValueError(f"a KVCache grows, but the pattern has {node}, which depends on the length")
        self._max_tokens = whole_number(max_tokens, "max_tokens", 1)
        limits.check_tokens(self._max_tokens)
        self._pool: Pool | None = None
        self._form: _Form | None = None
        self._latest_step: Step | None = None
        self._has_starts = False
        # The replays of a CUDA graph advance only the device's count.
        self._tokens, self._is_in_a_graph = 0, False
        # Where the last long crop went to, and the most tokens that it has held before and since.
        self._cut, self._written_before_cut, self._written = 0, 0, 0

    def __getstate__(self) -> dict[str, Any]:
        """A replay knows the addresses of its tables, so it cannot be copied."""
        return vars(self) | {"_latest_step": None}

    @property
    def tokens(self) -> int:
        """How many each row has been given. Once a step has been captured in a CUDA graph, this waits for the GPU."""
        if self._is_in_a_graph and self._pool is not None and not is_capturing(self._pool.k.device):
            self._tokens = int(self._pool.counts[0])
            self._written = max(self._written, self._tokens)
        return self._tokens

    @property
    def nbytes(self) -> int:
        """Of its keys and values. It is 0 before the first call."""
        return 0 if self._pool is None else self._pool.k.nbytes + self._pool.v.nbytes

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        starts: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float | None = None,
        bias: Tensor | Sequence[Tensor] | None = None,
        alibi_slopes: Tensor | None = None,
        softcap: float | None = None,
        score_mod: Callable[..., Tensor] | None = None,
        return_lse: bool = False,
        backend: str = "auto",
    ) -> Any:
        """Appends `k` and `v`, and gives what `attention` would for `q` on all the tokens so far. It has no gradient.

        Args:
            q, k, v: the new tokens, as [batch, heads or kv_heads, tokens, dim].
            starts: each row's first real token among all so far. It holds until another is given, and may change only
                while a row has had no real token.
            key_padding_mask, bias: their axis of keys covers all the tokens so far, or `max_tokens`.
        """
        optional, numbers = (starts, key_padding_mask, bias, alibi_slopes, score_mod), (scale, softcap, backend)
        if not is_traced():
            return self._attend(q, k, v, optional, numbers, return_lse)
        if not torch.compiler.is_compiling():
            raise NotImplementedError("layoutc's KVCache changes with each call, so it cannot be traced or transformed")
        return torch.compiler.disable(self._attend)(q, k, v, optional, numbers, return_lse)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, optional: tuple[Any, ...], numbers: tuple[Any, ...], return_lse: bool
    ) -> Any:
        if not isinstance(return_lse, bool):
            raise TypeError(f"return_lse must be a bool, got {type(return_lse).__name__}")
        starts, padding, bias, slopes, score_mod = optional
        key = key_of_step(q, k, v, numbers) if starts is padding is bias is slopes is score_mod is None else None
        if (step := self._latest_step) is not None and step.serves(key):
            results = self._repeat(step, q, k, v)
            return with_natural_log(results) if return_lse else results[0]
        scale, softcap, backend = numbers
        # The checks put the bias and the function in the forms of their fields.
        given = Arguments(
            q, k, v, bias, key_padding_mask=padding, alibi_slopes=slopes, starts=starts,
            digest=self._pattern.digest, scale=scale, softcap=softcap, backend=backend, score_mod=score_mod,
        )  # fmt: skip
        return self._check_and_attend(given, return_lse, key)

    def _repeat(self, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        after, pool = self._tokens_with(q), self._pool
        assert pool is not None
        step.append.run(pool.appended(k, v, pool.starts))
        try:
            results = step.attend.run((q, *step.stored))
        except BaseException:
            self._take_back(pool, q)
            raise
        self._count(after, is_capturing(q.device))
        return results

    def _check_and_attend(self, given: Arguments, return_lse: bool, key: Key | None) -> Any:
        if given.backend == "staged":
            raise NotImplementedError("backend='staged' does not serve a KVCache. The other backends do.")
        q, k, v = self._checked(*given[:3])
        # A step is the same again only if the checks have left its tensors as they were.
        key = key if q is given.q and k is given.k and v is given.v else None
        if not torch.is_grad_enabled():
            return self._append_and_attend(given, q, k, v, return_lse, key)
        captured = () if given.score_mod is None else checked_score_mod(given.score_mod, q).tensors
        with torch.no_grad():
            results = self._append_and_attend(given, q, k, v, return_lse, key)
        read = (q, k, v, *_terms(given.bias_0), *_terms(given.alibi_slopes), *captured)
        if not (learnt := [each for each in read if each.requires_grad]):
            return results
        refused = [_NoGradient.apply(each, *learnt) for each in (results if return_lse else [results])]
        return tuple(refused) if return_lse else refused[0]

    def _tokens_with(self, q: Tensor) -> int:
        if (after := self.tokens + q.shape[2]) > self._max_tokens:
            raise ValueError(
                f"the cache holds {self._tokens} of max_tokens={self._max_tokens}, so {q.shape[2]} more do not fit"
            )
        return after

    def _count(self, tokens: int, is_captured: bool) -> None:
        self._is_in_a_graph |= is_captured
        if not is_captured:
            self._tokens, self._written = tokens, max(self._written, tokens)

    def _checked(self, q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
        has_heads = isinstance(q, Tensor) and q.ndim == 4
        q, k, v = checks.checked_qkv(q, k, v)
        if not has_heads or q.shape[2] != k.shape[2] or not q.numel():
            raise ValueError(
                "q, k and v must be [batch, heads, tokens, dim], with the same new tokens and no empty axis; "
                f"got q {list(q.shape[not has_heads :])} and k {list(k.shape[not has_heads :])}"
            )
        if self._form is not None and (form := _form_of(q, k, v)) != self._form:
            name, now, first = next(
                each for each in zip(_Form._fields, form, self._form, strict=True) if each[1] != each[2]
            )
            raise ValueError(f"the cache was allocated for {name}={first}, but this call has {name}={now}")
        return q, k, v

    def _append_and_attend(
        self, given: Arguments, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, key: Key | None
    ) -> Any:
        """Whatever raises leaves the cache as it was."""
        after, is_captured = self._tokens_with(q), is_capturing(q.device)
        pool = self._pool or self._new_pool(q, k, v)
        if given.key_padding_mask is not None or given.bias_0 is not None:
            given = _by_keys(given, partial(_resized, tokens=after, room=self._max_tokens))
        starts = pool.starts if given.starts is None else self._new_starts(pool, given, q)
        if q.shape[2] <= MOST_DECODING_QUERIES:
            results = self._step(pool, given._replace(q=q, k=k, v=v, starts=starts), return_lse, key)
        else:
            if self._tokens or is_captured:
                keys, values, heads = pool.beside(k, v)
                given = given._replace(q=q, k=keys, v=values, starts=starts, q_offset_tensor=pool.counts)
                given = given._replace(page_table=pool.table, slot_heads=heads)
            else:
                given = _by_keys(
                    given._replace(q=q, k=k, v=v), lambda x: x[..., :after] if x.shape[-1] == self._max_tokens else x
                )
                if given.starts is not None or self._has_starts:
                    given = given._replace(starts=starts.clamp(max=after))
            results = attend_or_replay(given, self._pattern, None, return_lse)
            pool.append(k, v, starts)
        if starts is not pool.starts:
            pool.starts.copy_(starts)
            self._has_starts = True
        self._pool, self._form = pool, self._form or _form_of(q, k, v)
        self._count(after, is_captured)
        return results

    def _new_starts(self, pool: Pool, given: Arguments, q: Tensor) -> Tensor:
        """A key's slot follows from its distance to the start, so a start cannot move among the tokens held."""
        starts = checks.checked_starts(given.starts, q)
        if not starts.is_cpu and runs_kernels(given.backend, q.device, q.dtype):
            # Raising would wait for the device. The kernels give NaN for a negative start, which the row then keeps.
            return starts.where(starts.minimum(pool.counts) == pool.starts.minimum(pool.counts), -1)
        if not is_capturing(q.device):
            self._check_starts(pool.starts.tolist(), starts.tolist())
        return starts

    def _check_starts(self, held: list[int], given: list[int]) -> None:
        for row, (old, new) in enumerate(zip(held, given, strict=True)):
            if not 0 <= new <= self._max_tokens:
                raise ValueError(
                    f"starts must lie between 0 and max_tokens={self._max_tokens}, got starts[{row}] = {new}"
                )
            if min(old, self._tokens) != min(new, self._tokens):
                raise ValueError(
                    f"starts cannot move among the {self._tokens} tokens that the cache holds: "
                    f"starts[{row}] was {old}, and is now {new}"
                )

    def _new_pool(self, q: Tensor, k: Tensor, v: Tensor) -> Pool:
        return Pool(layout_for(self._pattern, self._max_tokens, q.shape[1]), self._max_tokens, q.shape[1], k, v)

    def _step(self, pool: Pool, given: Arguments, return_lse: bool, key: Key | None) -> Any:
        """Its keys are written before it attends, so every check comes first."""
        assert given.starts is not None
        on_pool = given._replace(
            k=pool.k, v=pool.v, page_table=pool.table, slot_heads=pool.slot_heads, q_offset_tensor=pool.offsets
        )
        recorded, tensors = replay_of(on_pool)
        if recorded is None:
            # The checks may read the offsets, which are the counts until the keys are written.
            on_pool = checked(on_pool._replace(q_offset_tensor=pool.counts), self._pattern)
            on_pool = on_pool._replace(q_offset_tensor=pool.offsets)
        append = pool.append_step(given.k, given.v, given.starts, given.backend)
        try:
            results = attend(on_pool, self._pattern, True) if recorded is None else recorded.run(tensors)
        except BaseException:
            self._take_back(pool, given.q)
            raise
        if key is not None and append is not None and recorded is not None:
            self._latest_step = Step(key, append, recorded, tensors[1:])
        return with_natural_log(results) if return_lse else results[0]

    def _take_back(self, pool: Pool, q: Tensor) -> None:
        """Undoes a step that failed. Its keys took only slots that no later query needs."""
        pool.counts.copy_(pool.offsets)
        self._written = max(self._written, self._tokens + q.shape[2])

    def reset(self) -> None:
        """Forgets every token, and keeps the slots for a sequence of the same form."""
        if self._pool is not None:
            self._pool.clear()
        self._has_starts = False
        self._tokens = self._cut = self._written_before_cut = self._written = 0

    def crop(self, tokens: int) -> None:
        """Goes back to so many tokens. Beyond the last 8, it raises if a key that would be needed is gone."""
        if (tokens := whole_number(tokens, "tokens", 0)) > self.tokens:
            raise ValueError(f"the cache has {self._tokens} tokens, so it cannot go back to {tokens}")
        if not self._can_crop(tokens):
            raise ValueError(
                f"the cache cannot go back from {self._written_over(tokens)} tokens to {tokens}: it has dropped a key"
            )
        if self._written_over(tokens) - tokens > MOST_DECODING_QUERIES:
            self._written_before_cut = max(self._written_before_cut, self._written)
            self._cut = self._written = tokens
        if self._pool is not None:
            self._pool.counts.fill_(tokens)
            self._tokens = tokens

    def _written_over(self, tokens: int) -> int:
        """The tokens that may have taken the slots of keys needed from there on. A crop vouches for those after it."""
        return max(self._written, self._written_before_cut) if tokens < self._cut else self._written

    def _can_crop(self, tokens: int) -> bool:
        if self._pool is None or (written := self._written_over(tokens)) - tokens <= MOST_DECODING_QUERIES:
            return True
        return all(
            kind.can_go_back(max(tokens - start, 0), written - start)
            for start in set(self._pool.starts.clamp(min=0).tolist())
            for kind in self._pool.slots.kinds
        )

    def reorder(self, rows: Tensor | Sequence[int]) -> None:
        """Row r becomes what row `rows[r]` was, as in a beam search. There may be more or fewer than before."""
        rows = torch.as_tensor(rows)
        if rows.dtype not in (torch.int32, torch.int64) or rows.ndim != 1 or not len(rows):
            raise ValueError(f"rows must be one or more integers, got {rows.dtype} of shape {list(rows.shape)}")
        if self._pool is None or self._form is None:
            return
        if not is_capturing(self._form.device) and not 0 <= int(rows.min()) <= int(rows.max()) < self._form.batch:
            raise ValueError(f"rows must lie between 0 and {self._form.batch - 1}, got {rows.tolist()}")
        self._pool.reorder(rows.to(self._form.device))
        if len(rows) != self._form.batch:
            self._form, self._latest_step = self._form._replace(batch=len(rows)), None


def _form_of(q: Tensor, k: Tensor, v: Tensor) -> _Form:
    return _Form(len(q), q.shape[1], k.shape[1], q.shape[3], v.shape[3], q.dtype, q.device)


def _terms(bias: Any) -> Sequence[Any]:
    return () if bias is None else bias if isinstance(bias, list | tuple) else (bias,)


def _by_keys(given: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    """Changes the unchecked options that have an axis of keys."""

    def changed(each: Any) -> Any:
        return change(each) if isinstance(each, Tensor) and each.ndim else each

    bias: Any = list(map(changed, _terms(given.bias_0))) or None
    return given._replace(key_padding_mask=changed(given.key_padding_mask), bias_0=bias)


def _resized(by_key: Tensor, tokens: int, room: int) -> Tensor:
    """Every call is one on `room` keys, so that its form stays the same from step to step."""
    if by_key.shape[-1] not in (1, tokens, room):
        raise ValueError(
            f"key_padding_mask and bias must cover the {tokens} tokens so far, or max_tokens={room}; "
            f"got {list(by_key.shape)}"
        )
    return pad(by_key, (0, room - tokens)) if by_key.shape[-1] == tokens else by_key


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *_: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError("layoutc's KVCache has no gradient. Train with layoutc.attention.")
