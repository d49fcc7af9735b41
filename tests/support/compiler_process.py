"""Runs Python where Triton compiles, which a process that has run the interpreter cannot do.

One server for each Triton imports it and torch, and each source runs in a fresh fork of that server.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import textwrap
import traceback
from pathlib import Path

from processes import start_python

# The compiler allocates a great deal, and is quicker if glibc keeps what it frees.
_ALLOCATOR = "glibc.malloc.tcache_count=4000:glibc.malloc.top_pad=0x10000000:glibc.malloc.mmap_threshold=0x2000000"
_SECONDS = 600


def run_compiling(source, triton_folder=None, **variables):
    """The JSON on the last line that `source` printed. It must succeed. `variables` are set after the imports.

    `triton_folder` holds a Triton to use in place of the environment's.
    """
    server = _server(triton_folder)
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "output"), Path(folder, "errors")
        print(json.dumps([textwrap.dedent(source), variables, str(output), str(errors)]), file=server.stdin, flush=True)
        status = server.stdout.readline()
        assert status, server.stderr.read()
        assert int(status) == 0, f"exit status {status}{errors.read_text()}"
        return json.loads(output.read_text().splitlines()[-1])


@functools.cache
def _server(triton_folder):
    source = "import compiler_process; compiler_process.serve()"
    if triton_folder is not None:
        source = f"import sys; sys.path.insert(0, {str(triton_folder)!r}); {source}"
    server = start_python(source, TRITON_INTERPRET=None, TRITON_DISABLE_LINE_INFO=1, GLIBC_TUNABLES=_ALLOCATOR)
    atexit.register(server.communicate)
    return server


def serve():
    from triton.runtime.cache import triton_key

    importlib.import_module("ahead_of_time")
    triton_key()  # Hashes the whole of Triton, and is cached.
    gc.freeze()
    for request in sys.stdin:
        if (child := os.fork()) == 0:
            _run_and_exit(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _run_and_exit(source, variables, output, errors):
    status = 1
    try:
        signal.alarm(_SECONDS)
        for stream, path in ((sys.stdout, output), (sys.stderr, errors)):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
        os.environ.update(variables)
        exec(source, {"__name__": "__main__"})
        sys.stdout.flush()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
