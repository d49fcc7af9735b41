"""With each supported Triton, the C launcher is found and is handed what Triton's own Python would hand it."""

import pytest

from compiler_process import run_compiling

pytest.importorskip("triton")

from tritons import EACH_RELEASE, folder_of

# `print` stands for the C launcher. The rest of the launcher object is Triton's own.
THREE_LAUNCHES = """
    import contextlib, io, json, types, torch, triton
    from triton.backends.nvidia.driver import CudaLauncher, wrap_handle_tensordesc
    from triton.tools.tensor_descriptor import TensorDescriptor
    from layoutc.runtime import c_launcher

    triton.runtime.driver.set_active(object())
    run, fills = object.__new__(CudaLauncher), []
    signature = {"k": "tensordesc<fp16[8, 8]>" if described else "*fp16", "n": "i32"}
    run.launch = wrap_handle_tensordesc(print, signature, [])
    settings = "launch_cooperative_grid launch_pdl gsan_enabled arg_annotations kernel_signature".split()
    settings += [f"{kind}_scratch_{what}" for kind in ("global", "profile") for what in ("size", "align")]
    vars(run).update(dict.fromkeys(settings, 0))

    def fill(addresses):
        fills.append(addresses)
        descriptor = TensorDescriptor.from_tensor(first, [8, 8])
        descriptor.base = addresses[0]
        return descriptor if described else addresses[0], 3

    def printed(launch, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            launch(*arguments)
        return text.getvalue()

    first, second = torch.zeros(2, 8, 8, dtype=torch.float16)
    launch = c_launcher.launcher_by_address(types.SimpleNamespace(run=run, function=7, packed_metadata=8), 5, fill)
    found, rehearsals = [printed(launch, 9, x) for x in (first, second, first)], len(fills)
    usual = [printed(run, 5, 1, 1, 9, 7, 8, None, None, None, *fill([x.data_ptr()])) for x in (first, second, first)]
    print(json.dumps([found, usual, rehearsals]))
"""


@EACH_RELEASE
@pytest.mark.parametrize("described", [False, True], ids=["pointers", "descriptors"])
def test_the_arguments_are_triton_s_and_are_worked_out_once_for_each_address(release, described):
    found, usual, rehearsals = run_compiling(f"\n    described = {described}" + THREE_LAUNCHES, folder_of(release))
    assert found == usual and found[0] != found[1]
    assert rehearsals == 2
