"""`RECIPE OUT MIRROR_KEY BYTES...`: for each count, train, die in a copy, and lose the folder.

SIGKILL comes once so many bytes have gone to the mirror, in the middle of a file or a request.
"""

import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import torch._dynamo  # noqa: F401  (an optimizer imports it; here that is paid for once)

from lmprep.storage.stores import open_store
from lmprep.train.mirror.background import Mirror
from lmprep.train.training import train_model


def train_until_killed(recipe, out, key, bytes_left):
    store = type(open_store(key.partition("=")[2]))
    apply, update, send, copied = store.apply, Mirror.update, socket.socket.send, threading.Event()

    def metered(write, content):
        nonlocal bytes_left
        written = write(content[:bytes_left])
        bytes_left -= written
        if not bytes_left:
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    def copy_file(source, target):
        metered(target.write_bytes, source.read_bytes())

    def send_some(connection, content):
        return metered(lambda part: send(connection, part), content)

    def send_parts(connection, parts):
        return send_some(connection, b"".join(parts))

    def metered_apply(self, changes):
        sockets = patch.multiple(socket.socket, send=send_some, sendmsg=send_parts)
        with patch("shutil.copyfile", copy_file), sockets:
            apply(self, changes)
        copied.set()

    def update_and_wait(mirror):  # else so short a run would end before its first copy
        copied.clear()
        update(mirror)
        assert copied.wait(60)

    store.apply, Mirror.update = metered_apply, update_and_wait
    train_model(recipe, out, overrides=[key])


if __name__ == "__main__":
    recipe, out, key, *limits = sys.argv[1:]
    for limit in limits:
        arguments = Path(recipe), Path(out), key, int(limit)
        life = multiprocessing.get_context("fork").Process(
            target=train_until_killed, args=arguments
        )
        life.start()
        life.join()
        assert life.exitcode == -signal.SIGKILL, life.exitcode
        shutil.rmtree(out)
