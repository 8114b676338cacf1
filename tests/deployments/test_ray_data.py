"""A table is spread over two workers by Ray Data."""

import subprocess
import sys

import pyarrow.parquet
import pytest

from jspec import SamplingParams, generate_table
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.extended]

PARAMS = {"seed": 5, "max_tokens": 6}
OPTIONS = {"prompt_template": "abc {text}", "id_column": "key"}
SCRIPT = f"""
import os, sys
import ray
from jspec import SamplingParams, TableWorker

class Worker(TableWorker):
    def __init__(self, **options):
        from jspec.loader.hf import keep_torch_out
        keep_torch_out()
        from tests import quick
        quick.simplify()
        super().__init__(**options)

    def __call__(self, batch):
        return super().__call__(batch).append_column("pid", [[os.getpid()] * len(batch)])

options = {OPTIONS} | dict(model=sys.argv[1], max_model_len={tiny.CONTEXT}, max_num_seqs=4)
options["sampling_params"] = SamplingParams(**{PARAMS})
ray.data.read_parquet(os.path.abspath("in.parquet")).repartition(8).map_batches(
    Worker,
    fn_constructor_kwargs=options,
    batch_format="pyarrow",
    batch_size=5,
    num_cpus=0,  # Reading takes a node's only one.
    compute=ray.data.ActorPoolStrategy(size=2),
).write_parquet(os.path.abspath("out"))
"""


def test_two_workers_give_the_rows_of_one_process(ray_cluster, target, plain, tmp_path):
    table = pyarrow.table({"key": range(40), "text": [None, *(str(n % 7) for n in range(39))]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    command = [sys.executable, "-c", SCRIPT, target]
    subprocess.run(command, env=ray_cluster[0], cwd=tmp_path, check=True, timeout=240)
    spread = pyarrow.parquet.read_table(tmp_path / "out").sort_by("key")
    single = generate_table(plain, table, SamplingParams(**PARAMS), **OPTIONS)
    assert len(spread["pid"].unique()) == 2 and len(single["generated_text"].unique()) > 30
    assert spread.drop_columns("pid").to_pylist() == single.to_pylist()
