"""Real processes that are killed, with files on disk or on an S3-compatible server on loopback."""

import json
import os
import signal
import subprocess
import sys
import time

import fsspec
import numpy as np
import pytest

from jspec.__main__ import main

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
from jspec.loader.hf import keep_torch_out
keep_torch_out()
from tests import quick
quick.simplify()
from jspec.batch import book, output
from jspec.generate import main
output.SAVE_SECONDS, write = 0.1, book.Book.write
book.Book.write = lambda own, results: write(own, results) or results and print(flush=True)
sys.exit(main())
"""


@pytest.fixture(scope="module")
def bucket():
    moto = pytest.importorskip("moto.server")
    pytest.importorskip("s3fs")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir("jobs")
        yield "s3://jobs"
    server.stop()


def texts(name):
    system, path = fsspec.url_to_fs(name, use_listings_cache=False)
    return sorted(
        (row["id"], row["text"]) for row in map(json.loads, system.cat_file(path).splitlines())
    )


def stored_bytes(name):
    system, path = fsspec.url_to_fs(name, use_listings_cache=False)
    return (
        system.du(f"{path}.parts")
        if "://" in name
        else os.path.exists(path) and os.path.getsize(path)
    )


def test_killed_jobs_end_with_each_row_once(bucket, target, sibling, tmp_path):
    """The second runs from the store alone: its input, its model and its compiled programs."""
    rng, source, model = np.random.default_rng(0), tmp_path / "in.txt", f"{bucket}/model"
    source.write_text("".join(f"abc {n}\n" for n in range(150)))
    fsspec.filesystem("s3").put_file(str(source), "jobs/in.txt")
    assert main(["convert", str(target), model]) == 0
    assert main(["convert", str(target), model]) == 2
    fsspec.filesystem("s3").put(f"{sibling}/", "jobs/drafter/", recursive=True)
    flags = (
        "--seed 7 --max-tokens 12 --max-model-len 64 --max-num-seqs 1 --max-num-batched-tokens 16"
    )
    flags = [*flags.split(), "-sc", '{"adaptive": false}', "--download-dir", tmp_path]

    def command(source, output, model, drafter):
        files = "--input", source, "--output", output, "--model", model, "--spec-model", drafter
        return list(map(str, [*files, *flags]))

    def start(job):
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{bucket}/xla"}
        words = [sys.executable, "-c", SCRIPT, *command(*job)]
        return subprocess.Popen(words, env=variables, stdout=subprocess.PIPE)

    def interrupt(job, number):
        goal = stored_bytes(job[1]) + rng.integers(500, 2000)
        with start(job) as process:
            process.stdout.readline()  # It has a result. Asking the store all along is costly.
            while process.poll() is None and stored_bytes(job[1]) < goal:
                time.sleep(0.02)
            process.send_signal(number)
            return process.wait(120)

    whole, on_disk = ((source, str(tmp_path / name), target, sibling) for name in ("whole", "out"))
    assert interrupt(on_disk, signal.SIGKILL) == -9
    assert main(["generate", *command(*whole)]) == main(["generate", *command(*on_disk)]) == 0
    programs = fsspec.filesystem("s3", use_listings_cache=False).find("jobs/xla")
    assert any("burst" in name for name in programs)

    stored = f"{bucket}/in.txt", f"{bucket}/out", model, f"{bucket}/drafter"
    assert (interrupt(stored, signal.SIGKILL), interrupt(stored, signal.SIGTERM)) == (-9, 143)
    with start(stored) as process:
        assert process.wait(300) == 0
    assert fsspec.filesystem("s3", use_listings_cache=False).find("jobs/xla") == programs
    assert texts(stored[1]) == texts(on_disk[1]) == texts(whole[1]) and len(texts(whole[1])) == 150
