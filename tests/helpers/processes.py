"""Child processes that start instantly, because they are forked from a server that has imported the libraries."""

import contextlib
import gc
import io
import multiprocessing
import os
import signal
import traceback

import pytest
import torch

from helpers.patches import apply_suite_patches

resource = pytest.importorskip("resource", reason="kills and limits need POSIX")

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    [
        "bgdebias",
        "pytest",
        "huggingface_hub",
        "scipy.stats",
        "transformers.models.dinov2.modeling_dinov2",
        "sklearn.metrics",
        "numba",
    ]
)


class ForkedProcess:
    """Runs `function(*arguments)` under `limits`, which name constants of `resource`, as in `FSIZE=1000`."""

    def __init__(self, function, *arguments, **limits):
        self.pipe, child_pipe = FORKSERVER_CONTEXT.Pipe()
        self.process = FORKSERVER_CONTEXT.Process(
            target=_run_child, args=(child_pipe, function, arguments, dict(os.environ), limits)
        )
        self.process.start()
        child_pipe.close()
        self.pipe.recv()

    def kill_after(self, seconds):
        """Kill the process group unless it finishes within `seconds`, and return whether it was killed."""
        if not self.pipe.poll(seconds):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        return self.process.exitcode == -signal.SIGKILL

    def wait_for_result(self):
        """Return the function's result or exit status, and its standard output and error."""
        if not self.pipe.poll(400):
            self.kill_after(0)
            raise AssertionError("the process timed out")
        result = self.pipe.recv()
        self.process.join()
        return result

    def assert_succeeds(self):
        status, output = self.wait_for_result()
        assert not status, output[-3000:]


def _run_child(pipe, function, arguments, environment, limits):
    os.setsid()
    gc.freeze()  # A collection would scan, and so copy, the whole heap of the fork server.
    os.environ.update(environment)
    torch.set_num_threads(1)
    apply_suite_patches(pytest.MonkeyPatch())
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    pipe.send("started")
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            status = function(*arguments)
        except SystemExit as exit_request:
            status = exit_request.code
        except Exception:
            status = "crashed"
            traceback.print_exc()
    pipe.send((status, output.getvalue()))
