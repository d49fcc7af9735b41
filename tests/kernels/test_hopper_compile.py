"""The Hopper kernels compile with each supported Triton, and have none of the faults that their interpreter hides."""

from collections import Counter

import pytest

from assembly import arrivals_follow_barriers, instructions_of, overwritten_factors, product_loops, under_votes
from compiler_process import run_compiling
from layoutc.schedule import policy
from layoutc.schedule.settings import SHARED_MEMORY, hopper_width, recorded_hopper_settings

pytest.importorskip("triton")

from tritons import EACH_RELEASE, folder_of

KERNELS = {"hopper_forward": "forward", "hopper_backward_q": "dq", "hopper_backward_kv": "dkv"}
TMA_COPY, THREAD_COPY = "UTMALDG.4D", "LDGSTS.E.BYPASS.128"
# A multiprocessor's registers, and the shared memory that the system keeps for each program.
REGISTERS, RESERVED_BYTES = 65_536, 1024


def compile_and_check(release, kernels=tuple(KERNELS), **call):
    source = f"""
        import json, triton
        from ahead_of_time import compile_hopper_call
        assert triton.__version__ == {release!r}, triton.__file__
        print(json.dumps(compile_hopper_call({kernels!r}, **{call!r})))
    """
    reports = run_compiling(source, folder_of(release))
    for name, report in reports.items():
        cta, code = (
            recorded_hopper_settings(
                "dqkv" if "adds dq" in call.get("features", ()) else KERNELS[name.split()[0]],
                hopper_width(call["head_dim"], call.get("value_dim", call["head_dim"])),
            ),
            instructions_of(report.pop("sass")),
        )
        if (report["consumers"], report["starting registers"]) != (cta.consumers, cta.starting_registers):
            cta = policy.beside_score_function(cta, "dkv", is_light=False, only_adds=False)
        opcodes = report["opcodes"] = Counter(each.opcode for each in code)
        arrivals = arrivals_follow_barriers(report.pop("ptx"))

        assert cta.programs * (report["shared"] + RESERVED_BYTES) <= SHARED_MEMORY[90] + RESERVED_BYTES, name
        assert cta.programs * report["registers"] <= REGISTERS, name
        assert opcodes["USETMAXREG.TRY_ALLOC.CTAPOOL"] and opcodes[THREAD_COPY], name
        # Where ptxas gives up on overlapping products, it waits after each instruction.
        assert opcodes["WARPGROUP.DEPBAR.LE"] == report["source waits"], name
        # One thread releases a slot of each ring, for a whole consumer.
        assert len(arrivals) >= 2 * cta.consumers and all(arrivals), name
        assert [overwritten_factors(loop) for loop in product_loops(code)] == [set()] * (cta.consumers + cta.adds_dq), (
            name
        )
        if name == "hopper_forward":
            rescaling = {each.opcode.split(".")[0] for each in under_votes(code)}
            assert "FMUL" in rescaling and not rescaling & {"BAR", "HGMMA", "WARPGROUP"}, name
    return list(reports.values())


@EACH_RELEASE
class TestEachRelease:
    @pytest.mark.long
    def test_a_plain_call_uses_tma(self, release):
        for report in compile_and_check(release, layout="window", dtype="bfloat16", head_dim=128):
            assert report["opcodes"][TMA_COPY]

    @pytest.mark.long
    @pytest.mark.parametrize(("inputs", "head_dim"), [("blocks", 128), ("flags", 64)])
    def test_a_term_compiles(self, release, inputs, head_dim):
        forward, *_ = compile_and_check(release, inputs=inputs, head_dim=head_dim)
        assert bool(forward["opcodes"][TMA_COPY]) == (inputs == "blocks")

    @pytest.mark.long
    @pytest.mark.parametrize("head_dim", [64, 128])
    @pytest.mark.parametrize("features", [["softcap", "alibi"], ["nested lookups", "key bias"]], ids=str)
    def test_a_score_function_compiles(self, release, features, head_dim):
        kernels = [name for name in KERNELS if "softcap" in features or name != "hopper_backward_q"]
        call = {"layout": "window", "dtype": "bfloat16", "head_dim": head_dim, "features": features}
        for report in compile_and_check(release, kernels, **call):
            assert report["opcodes"]["MUFU.TANH" if "softcap" in features else "LDG.E.U8.CONSTANT"]

    @pytest.mark.long
    @pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (256, 256)])
    def test_wide_heads_compile(self, release, head_dim, value_dim):
        call = {"dtype": "bfloat16", "head_dim": head_dim, "value_dim": value_dim}
        compile_and_check(release, layout="window", **call)
        compile_and_check(release, layout="window", features=["packed"], **call)
        compile_and_check(release, layout="passes", padded=True, features=["dropout", "key bias", "packed"], **call)

    @pytest.mark.long
    @pytest.mark.parametrize("head_dim", [64, 128])
    @pytest.mark.parametrize(("dtype", "features"), [("bfloat16", []), ("float16", ["key bias"])], ids=str)
    def test_five_products_compile(self, release, head_dim, dtype, features):
        call = {"layout": "causal", "dtype": dtype, "head_dim": head_dim, "features": ["adds dq", *features]}
        (report,) = compile_and_check(release, ["hopper_backward_kv"], **call)
        assert report["opcodes"]["UTMAREDG.2D.ADD"]

    @pytest.mark.long
    @pytest.mark.parametrize(
        ("dims", "features"),
        [((64, 64), ["key bias", "float32 matrix"]), ((128, 128), ["full bias"]), ((192, 128), ["matrix", "dropout"])],
        ids=str,
    )
    def test_a_bias_matrix_is_copied_in_whole_vectors(self, release, dims, features):
        call = {"layout": "window", "dtype": "bfloat16", "head_dim": dims[0], "value_dim": dims[1]}
        for report in compile_and_check(release, features=features, **call):
            assert not report["opcodes"]["LDGSTS.E.64"] and report["opcodes"]["LDGSTS.E"] <= 3

    def test_every_feature_compiles_together(self, release):
        features = {"kv_heads": 2, "padded": True, "features": ["dropout", "key bias"]}
        for report in compile_and_check(release, layout="passes", dtype="float16", head_dim=64, **features):
            assert report["branches"] == ["continues", "has_splits"]
            assert not report["opcodes"][TMA_COPY]


@pytest.mark.long
def test_packed_sequences_compile_with_the_fullest_shared_memory():
    """One more vector for each walked tile would cost each of these kernels a slot."""
    forward, *backward = KERNELS
    call = {"layout": "causal", "dtype": "bfloat16"}
    compile_and_check("3.6.0", [forward], head_dim=64, features=["packed"], **call)
    compile_and_check("3.6.0", backward, head_dim=128, features=["packed", "dropout"], **call)


@pytest.mark.long
@pytest.mark.parametrize("head_dim", [64, 128])
def test_runs_and_regions_compile(head_dim):
    compile_and_check(
        "3.6.0", layout="long causal", dtype="bfloat16", head_dim=head_dim, features=["starts", "regions"]
    )


@pytest.mark.long
@pytest.mark.parametrize(("inputs", "head_dim"), [("every option", 128), ("every option", 64), ("by rank", 128)])
def test_terms_compile_with_the_fullest_shared_memory_and_sorted_queries(inputs, head_dim):
    compile_and_check("3.6.0", inputs=inputs, head_dim=head_dim)


@pytest.mark.long
@pytest.mark.parametrize("inputs", ["blocks", "flags"])
def test_terms_compile_beside_both_gradients_of_a_latent_head(inputs):
    assert len(compile_and_check("3.6.0", ["hopper_backward_kv"], inputs=inputs, head_dim=192, value_dim=128)) == 1


LOOP = """
.L_x_0:
        /*0000*/       LDSM.16.M88.4 R24, [R2] ;
.L_x_1:
        /*0010*/       {top} ;
        /*0020*/       HGMMA.64x64x16.F32.BF16 R56, R24, gdesc[UR4], RZ, !UPT, gsb0 ;
        /*0030*/       WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
        /*0040*/       {middle} ;
        /*0050*/       HGMMA.64x64x16.F32.BF16 R88, R28, gdesc[UR8].tnspB, R88, gsb0 ;
        /*0060*/   @P0 BRA `(.L_x_1) ;
        /*0070*/       MOV R27, RZ ;
        /*0080*/  @!P1 BRA `(.L_x_0) ;
"""


@pytest.mark.parametrize(
    ("top", "middle", "overwritten"),
    [
        ("NOP", "F2FP.BF16.F32.PACK_AB R28, R57, R56", set()),
        ("NOP", "F2FP.BF16.F32.PACK_AB R25, R57, R56", {25}),
        ("MOV R25, R9", "F2FP.BF16.F32.PACK_AB R25, R57, R56", set()),
        ("@P2 MOV R25, R9", "F2FP.BF16.F32.PACK_AB R25, R57, R56", {25}),
        ("NOP", "LDS.128 R24, [R3]", {24, 25, 26, 27}),
        ("NOP", "SHFL.BFLY PT, R26, R4, 0x1, 0x1f", {26}),
        ("NOP", "HGMMA.64x64x16.F32.BF16 R0, gdesc[UR4], RZ, !UPT", {24, 25, 26, 27}),
    ],
)
def test_an_overwritten_factor_is_found(top, middle, overwritten):
    (loop,) = product_loops(instructions_of(LOOP.format(top=top, middle=middle)))
    assert overwritten_factors(loop) == overwritten


@pytest.mark.parametrize(
    ("between", "follows"),
    [
        ("add.s32 %r1, %r2, 8;", True),
        ("ld.shared.b32 %r3, [%r2];", False),
        ("wgmma.wait_group.sync.aligned 0;", False),
        ("$L__BB0_7:", False),
    ],
)
def test_an_arrival_without_its_barrier_is_found(between, follows):
    arrive = "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"
    assert arrivals_follow_barriers("\n".join([arrive, "bar.sync 2, 128;", between, arrive])) == [False, follows]


def test_the_jump_back_from_a_moved_wait_is_no_loop():
    moved = """
.L_x_3:
        /*0090*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3 ;
        /*00a0*/  @!P0 BRA `(.L_x_3) ;
        /*00b0*/       BRA `(.L_x_2) ;
"""
    loop = LOOP.format(top="NOP ;\n        /*0018*/ NOP ;\n        /*001c*/ NOP", middle="NOP")
    loop = loop.replace("        /*0050*/", ".L_x_2:\n        /*0050*/")
    assert product_loops(instructions_of(loop + moved)) == product_loops(instructions_of(loop))
