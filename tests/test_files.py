"""Model files that are damaged, and writes that fail half-way."""

import numpy as np
import pytest

from zsr_dask._archive import read_archive, write_archive, write_whole
from zsr_dask._files import replacing


def test_an_archive_damaged_anywhere_is_intact_or_gives_our_error(tmp_path):
    path = tmp_path / "model.zsr"
    write_archive(path, "model", {"weights": np.arange(3.0)})
    sound, messages = path.read_bytes(), []
    spoiled = [sound[:end] for end in range(0, len(sound), 7)]
    for at, byte in enumerate(sound):
        spoiled += [sound[:at] + bytes([byte ^ bits]) + sound[at + 1 :] for bits in (1, 8, 255)]
    for content in spoiled:
        path.write_bytes(content)
        try:
            assert read_archive(path, "model")["weights"].tolist() == [0, 1, 2]
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(spoiled) / 2
    assert all("is not a zsr-dask model, or it is damaged" in message for message in messages)


def test_a_write_that_fails_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "new" / "folders" / "a[1].zsr"
    write_whole(path, b"old")

    def fail():
        with replacing(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
