import pyarrow as pa

from lmprep.prep.corpus import SCHEMA
from lmprep.prep.groups.parts import Destination, write_parts


def test_held_out_documents_do_not_keep_their_batches_in_memory(tmp_path):
    held = []

    def batches():  # of 1 MB
        for number in range(40):
            texts = [f"{number} {row} ".ljust(2000) for row in range(500)]
            yield pa.record_batch([texts, ["a"] * 500, range(500)], schema=SCHEMA)
            held.append(pa.total_allocated_bytes())

    parts = write_parts(batches(), Destination(tmp_path, "a", 0, val_fraction=0.01))
    assert {part.split for part in parts} == {"train", "val"}
    assert max(held[20:]) - max(held[:20]) < 5e6
