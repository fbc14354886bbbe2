"""A private MPS daemon, under which ranks that share a GPU run at the same time."""

import os
import subprocess
import tempfile
import time

from mylib.testing._placement import MPS_CONTROL

# Ends the daemon once every holder of its standard input has gone, however they went.
_KEEPER = f"""
{MPS_CONTROL} -f </dev/null &
cat
echo quit | {MPS_CONTROL}
wait
rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
"""
_PATIENCE_SECONDS = 20


class Daemon:
    """One for the process, since a GPU takes one MPS server. It runs while it has users."""

    def __init__(self) -> None:
        self.environment: dict[str, str] = {}
        self.lease = -1
        """A descriptor for every rank to inherit."""
        self._users = 0

    def acquire(self) -> None:
        self._users += 1
        if self._users > 1:
            return
        directory = tempfile.mkdtemp(prefix="mylib-mps-")
        self.environment = {
            "CUDA_MPS_PIPE_DIRECTORY": directory,
            "CUDA_MPS_LOG_DIRECTORY": directory,
        }
        watched, self.lease = os.pipe()
        self._keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER],
            stdin=watched,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | self.environment,
            start_new_session=True,
        )
        os.close(watched)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not os.path.exists(os.path.join(directory, "control")):
            if time.monotonic() > deadline:
                self.release()
                raise RuntimeError("MPS did not start; set MYLIB_TEST_PLACEMENT=time-sliced")
            time.sleep(0.02)

    def release(self) -> None:
        self._users -= 1
        if self._users == 0:
            os.close(self.lease)
            self._keeper.wait(_PATIENCE_SECONDS)


daemon = Daemon()
