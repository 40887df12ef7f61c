"""Compiling with no driver, and the disk cache."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import bngraph as bg
from bngraph.backends.cuda.nvrtc import Nvrtc, find_nvrtc
from bngraph.support.cache import DiskCache, cache_folder
from tests.backends.cuda import kernels

SMALL = kernels.NARROW["float16"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BNGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    names, compile = [], Nvrtc.compile

    def counted(self, source, arch):
        names.append(source.name)
        return compile(self, source, arch)

    monkeypatch.setattr(Nvrtc, "compile", counted)
    return names


@pytest.mark.parametrize(
    ("major", "arch"), [(12, 60), (12, 70), (12, 80), (12, 90), (13, 75), (13, 90)]
)
def test_the_device_header_compiles_without_spills(major, arch):
    compiler = find_nvrtc(major)
    assert compiler.version[0] == major
    for source in kernels.ALL:
        cubin = compiler.compile(source, arch)
        assert cubin.image.startswith(b"\x7fELF")
        assert 0 < cubin.registers <= 128
        assert cubin.spilled_bytes == 0


def test_spills_are_reported():
    body = """
    float kept[64];
    _Pragma("unroll") for (int k = 0; k < 64; ++k) kept[k] = load_shared_by_blocks(x + k * t);
    meet(args.counters, 2, !blockIdx.x);
    _Pragma("unroll") for (int k = 0; k < 64; ++k) store(y + k * t, kept[k]);"""
    cubin = find_nvrtc().compile(kernels.kernel("crowded", body, bounds="1024, 2"), 90)
    assert cubin.registers == 32
    assert min(cubin.spilled_bytes, cubin.stack_bytes) >= 4 * 32


def test_errors_name_their_cause():
    with pytest.raises(bg.BackendError, match=r"(?s)cannot compile broken for sm_90.*nonsense"):
        find_nvrtc().compile(kernels.kernel("broken", "nonsense();"), 90)
    with pytest.raises(bg.BackendError, match=r"(?s)sm_70.*architecture"):
        find_nvrtc(13).compile(SMALL, 70)
    with pytest.raises(bg.BackendError, match="NVRTC 99 is not installed"):
        find_nvrtc(99)


def test_a_cubin_is_compiled_once_for_each_text_card_and_compiler(folder, compiles):
    other = SMALL._replace(text=SMALL.text.replace("x + i", "x + t"))
    requests = [(13, SMALL, 90), (13, other, 90), (13, SMALL, 80), (12, SMALL, 90)]
    images = [find_nvrtc(major).cached_images([each], arch)[0] for major, each, arch in requests]
    assert len(set(images)) == len(compiles) == 4
    assert find_nvrtc(13).cached_images([other, SMALL], 90) == [images[1], images[0]]
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda good: good[:-1], lambda good: good[:99] + b"?" + good[100:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_cubin_is_rebuilt(folder, compiles, damage):
    good = find_nvrtc().cached_images([SMALL], 90)
    (path,) = folder.glob("*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert find_nvrtc().cached_images([SMALL], 90) == good
    assert find_nvrtc().cached_images([SMALL], 90) == good
    assert len(compiles) == 2


def test_an_entry_under_another_key_is_a_miss(folder):
    cache = DiskCache("test")
    cache.write("one", b"content")
    (cache.folder / "one").rename(cache.folder / "two")
    assert cache.read("two") is None


@pytest.mark.parametrize("obstacle", ["a file", "read-only", "no rename", "no home"])
def test_a_cache_that_cannot_be_written_is_harmless(folder, monkeypatch, obstacle):
    def raising(error):
        def refuse(*_, **__):
            raise error

        return refuse

    if obstacle == "a file":
        folder.write_text("in the way")
    elif obstacle == "no home":
        monkeypatch.delenv("BNGRAPH_CACHE_DIR")
        monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
        monkeypatch.setattr(Path, "home", raising(RuntimeError))
        assert cache_folder() is None
    else:  # root may write to any folder, so permissions alone would test nothing
        step = "open" if obstacle == "read-only" else "replace"
        monkeypatch.setattr(Path, step, raising(PermissionError))
    assert find_nvrtc().cached_images([SMALL], 90)[0].startswith(b"\x7fELF")
    assert not list(folder.glob("*/*"))


def test_two_processes_may_fill_the_cache_at_once(folder):
    contents = [bytes([n]) * (1 << 20) for n in (1, 2)]
    cache, seen = DiskCache("test"), set()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        writes = [pool.submit(cache.write, "key", each) for each in contents * 30]
        writes[0].result()
        while not writes[-1].done():
            seen.add(cache.read("key"))
    assert seen | {cache.read("key")} <= set(contents)
    assert [path.name for path in cache.folder.iterdir()] == ["key"]
