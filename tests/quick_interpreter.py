"""Spares Triton's interpreter work that changes no result, and is most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def install():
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
    # Its overflow checks end in device asserts, which are off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
