"""The cache of compiled kernels, with a kernel of one line."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradbound.fast import compiler
from gradbound.fast.compiler import compile_kernel


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADBOUND_KERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    (tmp_path / "answer.c").write_text("int answer(void) { return N; }\n")
    if compile_kernel("answer", N=1) is None:
        pytest.skip("no C compiler with OpenMP")
    return tmp_path / "cache"


def test_a_kernel_is_compiled_once(monkeypatch):
    monkeypatch.setattr(compiler, "_compile", None)
    assert compile_kernel("answer", N=1).answer() == 1


def test_the_key_holds_constants_source_compiler_and_processor(cache, monkeypatch, tmp_path):
    assert compile_kernel("answer", N=2).answer() == 2
    (tmp_path / "answer.c").write_text("int answer(void) { return N + EXTRA; }\n")
    # One command that means something else on each machine, as `cc -march=native` does.
    monkeypatch.setenv("CC", """sh -c 'exec cc -DEXTRA=$MACHINE "$@"' cc""")
    for machine in (10, 20):
        monkeypatch.setenv("MACHINE", str(machine))
        compiler._target.cache_clear()
        assert compile_kernel("answer", N=2).answer() == 2 + machine
    (tmp_path / "answer.c").write_text("int answer(void) { return N * EXTRA; }\n")
    assert compile_kernel("answer", N=2).answer() == 40
    assert len(list(cache.iterdir())) == 5


def test_a_damaged_file_is_not_loaded(cache):
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:1000])
    assert compile_kernel("answer", N=1).answer() == 1
    assert len(whole) in [path.stat().st_size for path in cache.iterdir()]


def test_jobs_may_compile_the_same_kernel_at_once(cache):
    with ThreadPoolExecutor(4) as jobs:
        assert list(jobs.map(lambda _: compile_kernel("answer", N=7).answer(), range(4))) == [7] * 4
    assert {path.suffix for path in cache.iterdir()} == {".so"}


def test_kernels_work_where_no_cache_can_be_written(cache):
    shutil.rmtree(cache)
    cache.write_text("a file is in the way")
    assert compile_kernel("answer", N=3).answer() == 3
