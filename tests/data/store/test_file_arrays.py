from contextlib import closing

import numpy as np
from data.kit import start_python, write_ids
from hypothesis import given
from hypothesis import strategies as st

from kilnlm.data.store.file_arrays import FileArray, FilePool


@given(st.integers(0, 3000), st.integers(-1, 1001), st.floats(0, 1))
def test_a_sorted_array_is_searched_from_any_guess(tmp_path_factory, count, value, near):
    ends = np.arange(count) // 3
    path = write_ids(tmp_path_factory.getbasetemp() / "sorted", ends, "<u8")
    with closing(FilePool()) as files:
        assert (
            FileArray(files, str(path), 0, np.dtype("<u8"), count).bisect_right(value, near)
            == (ends <= value).sum()
        )


def test_thousands_of_files_need_few_descriptors(tmp_path):
    for number in range(2000):
        write_ids(tmp_path / f"{number:04}.bin", np.arange(20) + 20 * number)
    code = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "with opened(sys.argv[1], None) as corpus:\n"
        "    print(sorted(epoch(corpus, 30)) == packed(range(40_000), 30))"
    )
    assert start_python(code, tmp_path).communicate()[0] == "True\n"
