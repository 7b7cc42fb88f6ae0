"""These tests run the kernels on a GPU if there is one, and otherwise under Triton's interpreter."""

import dataclasses
import functools

import pytest

from tests.support.interpreter import enable_triton_interpreter_without_gpu

enable_triton_interpreter_without_gpu()


@pytest.fixture(scope="session", autouse=True)
def speed_up_interpreter():
    """The interpreter patches the whole language again at each call of a device function, and checks every sum."""
    from triton.runtime import interpreter

    patch_language_once = functools.cache(interpreter._patch_lang)

    def call_device_function(self, *args, **kwargs):
        patch_language_once(self.fn)
        return self.rewrite()(*args, **kwargs)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
