"""Random mixes of static and run-time nodes, against the oracle."""

import random

import numpy as np
import pytest
import torch

import with_inputs
from random_inputs import random_mix
from sweeps import sweep
from targets import QUICK_OR_LONG, only_on

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), only_on(*QUICK_OR_LONG)]


def sizes_for(target, rng):
    heads, kv_heads = rng.choice([(1, 1), (2, 1), (2, 2)] + [(4, 2)] * (1 if target.is_interpreted else 3))
    return {"heads": heads, "kv_heads": kv_heads, "keys": rng.randint(40, 150 if target.is_interpreted else 700)}


def run(target, mix, mask=None, **options):
    case = mix.case
    q, k, v = target.inputs(mix.batch, case.heads, case.queries, 16, keys=case.keys, kv_heads=mix.kv_heads)
    mask = mask and mask(case.spec, mix.inputs, q, k, layer=case.layer)
    with_inputs.check(target, case.spec, mix.inputs, q, k, v, mask, layer=case.layer, **options)


@pytest.mark.parametrize("seed", sweep(range(16), 4))
def test_plain_calls(target, seed, tmp_path):
    sizes = sizes_for(target, rng := random.Random(seed))
    queries = rng.choice([sizes["keys"]] * 3 + [rng.randint(9, sizes["keys"] + 30)])
    q_offset = rng.choice([None, None, rng.randint(0, 40)])
    mix = random_mix(seed, tmp_path, batch=rng.choice([1, 2]), queries=queries, q_offset=q_offset, **sizes)
    run(target, mix, **({} if q_offset is None else {"q_offset": q_offset}))


@pytest.mark.parametrize("seed", sweep(range(100, 106), 1))
def test_packed_documents(target, seed, tmp_path):
    sizes = sizes_for(target, rng := random.Random(seed))
    mix = random_mix(seed, tmp_path, queries=sizes["keys"], any_length=True, **sizes)
    bounds = [0, *sorted(rng.choices(range(sizes["keys"] + 1), k=rng.randint(1, 3))), sizes["keys"]][
        : rng.choice([-1, 9])
    ]

    def mask(*call, layer):
        return with_inputs.mask_of_sequences(*call, with_inputs.documents(bounds), layer=layer)

    run(target, mix, mask, cu_seqlens=torch.tensor(bounds, device=target.device), max_seqlen=max(*np.diff(bounds), 1))


@pytest.mark.parametrize("seed", sweep(range(200, 206), 1))
def test_left_padded_rows_in_a_static_cache(target, seed, tmp_path):
    sizes = sizes_for(target, rng := random.Random(seed))
    queries = rng.choice([4, 20, sizes["keys"]])
    offset, starts = rng.randint(0, sizes["keys"] - queries), [0, rng.randint(0, sizes["keys"] // 2)]
    mix = random_mix(seed, tmp_path, batch=2, queries=queries, q_offset=offset, any_length=True, **sizes)

    def mask(*call, layer):
        extents = [(row, start, sizes["keys"]) for row, start in enumerate(starts)]
        return with_inputs.mask_of_sequences(*call, extents, offset, layer)

    bounds = {"starts": starts, "q_offset": offset}
    run(target, mix, mask, **with_inputs.tensors_of(bounds, target.device))
