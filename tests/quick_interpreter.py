"""Spares Triton's interpreter work that changes no result, and is most of its time."""

from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter


def install():
    _patch_the_language_once()
    _derive_each_type_once()
    # Its overflow checks end in device asserts, which are off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _patch_the_language_once():
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once_for_each_module(function):
        """It would patch the whole language again at every call of a helper."""
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch_language(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_for_each_module, launch_afresh


def _derive_each_type_once():
    """Every operation would work out its types and shapes again. Triton's own code still checks each new one."""
    init_block, init_tensor, numpy_type_of = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def init_known_block(self, element_ty, shape):
        sizes = [size.value if type(size) is core.constexpr else size for size in shape]
        key = element_ty.name, type(shape), *sizes, *map(type, sizes)
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def init_known_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type_of(dtype)
        return numpy_types[dtype.name]

    core.block_type.__init__, core.tensor.__init__ = init_known_block, init_known_tensor
    interpreter._get_np_dtype = known_numpy_type
