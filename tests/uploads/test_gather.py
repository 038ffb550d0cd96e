import stat
import tarfile
import zipfile

import pytest

from loramux.errors import InvalidAdapter, TooLarge
from loramux.uploads import adapter_files, gather
from tests.uploads.packing import (
    ADAPTER,
    LIMIT,
    PACKERS,
    gathered,
    tar_of,
    under,
    unpack_in_this_process,
    write,
    zip_of,
)

CONFIG = {"adapter_config.json": b"{}"}
TOKENIZER = {"tokenizer.json": b"t", "tokenizer_config.json": b"c", "chat_template.jinja": b"j"}
TRAINER_STATE = {"optimizer.pt": b"o", "rng_state.pth": b"r", "training_args.bin": b"a", "README.md": b"#"}
TORCH_ZIP = zip_of({"adapter_model/data.pkl": b"pickle", "adapter_model/data/0": b"storage"})
HEAD = {"head_config.json": b"{}", "pytorch_model_head.bin": b"h"}
ADAPTERHUB = CONFIG | HEAD | {"pytorch_adapter.bin": b"w"}
SAFE_ADAPTERHUB = CONFIG | {
    "head_config.json": b"{}",
    "adapter.safetensors": b"w",
    "model_head.safetensors": b"h",
}
FUSION = {"adapter_fusion_config.json": b"{}", "pytorch_model_adapter_fusion.bin": b"f"}


@pytest.fixture(params=["folder", *PACKERS])
def sent(request, monkeypatch):
    """Turns files into what a client sends. An archive's name says nothing of its format."""
    unpack_in_this_process(monkeypatch)
    return lambda files: files if request.param == "folder" else {"upload": PACKERS[request.param](files)}


ACCEPTED = {
    "plain": (ADAPTER, ADAPTER),
    "checkpoint": (under("run/checkpoint-500/", ADAPTER | TOKENIZER | TRAINER_STATE), ADAPTER | TOKENIZER),
    "macos": (under("Zoë/", ADAPTER) | under("__MACOSX/Zoë/", ADAPTER) | {".DS_Store": b""}, ADAPTER),
    "dot-slash": (under("./", ADAPTER), ADAPTER),
    "safetensors-wins": (ADAPTER | {"adapter_model.bin": TORCH_ZIP}, ADAPTER),
    "pickle": (CONFIG | {"adapter_model.bin": TORCH_ZIP}, CONFIG | {"adapter_model.bin": TORCH_ZIP}),
    "adapterhub": (under("run/sst/", ADAPTERHUB | TRAINER_STATE), ADAPTERHUB),
    "adapterhub-safetensors-wins": (ADAPTERHUB | SAFE_ADAPTERHUB, SAFE_ADAPTERHUB),
    "final-above-checkpoints": (ADAPTER | under("checkpoint-1/", CONFIG | TOKENIZER), ADAPTER),
    "beside-a-merged-copy": (ADAPTER | {"model.safetensors": b"m"}, ADAPTER),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_only_the_adapters_own_files_are_kept(tmp_path, sent, case):
    files, expected = ACCEPTED[case]
    assert gathered(tmp_path, sent(files)) == expected


REFUSED = {
    "several": (
        under("run/checkpoint-1000/", ADAPTER) | under("run/checkpoint-500/", ADAPTER),
        "several adapters or checkpoints: 'run/checkpoint-500', 'run/checkpoint-1000'",
    ),
    "fusion": (FUSION, "AdapterFusion"),
    "fusion-beside-its-adapter": (under("a/", ADAPTERHUB) | under("fusion/", FUSION), "AdapterFusion"),
    "only-a-head": (HEAD, "no adapter_config.json"),
    "mlx": (CONFIG | {"adapters.safetensors": b"w"}, "MLX"),
    "merged": ({"config.json": b"{}", "model.safetensors": b"w"}, "full or merged model"),
    "merged-shards": ({"config.json": b"{}", "pytorch_model-00001-of-00002.bin": b"w"}, "full or merged"),
    "no-config": ({"adapter_model.safetensors": b"w"}, "no adapter_config.json"),
    "no-config-pickle": ({"adapter_model.bin": TORCH_ZIP}, "no adapter_config.json"),
    "no-weights": (CONFIG | {"README.md": b""}, "no weights"),
    "weights-elsewhere": (CONFIG | {"old/adapter_model.bin": b"w"}, "no weights"),
    "nested-archive": ({"a.zip": zip_of(ADAPTER), "notes.txt": b""}, "Send it alone"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_one_peft_adapter_is_refused_with_the_cause(tmp_path, sent, case):
    files, cause = REFUSED[case]
    with pytest.raises(InvalidAdapter, match=cause):
        gathered(tmp_path, sent(files))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no files"),
        ({"a.zip": zip_of({})}, "no files"),
        ({"weights.pt": TORCH_ZIP}, "PyTorch weights file that came alone"),
        ({"a.7z": b"7z\xbc\xaf\x27\x1c"}, "7z archive"),
        ({"a.zip": b"<html>Sign in</html>"}, "not a zip or a tar"),
        ({"lora.gguf": b"GGUF"}, "GGUF"),
        ({"notes.txt": b"hello"}, "no adapter_config.json: found 'notes.txt'"),
    ],
)
def test_a_lone_file_that_is_no_adapter_is_named(tmp_path, files, cause):
    with pytest.raises(InvalidAdapter, match=cause):
        gathered(tmp_path, files)


@pytest.mark.parametrize("kind", PACKERS)
def test_each_format_unpacks_within_the_limits_of_its_process(tmp_path, kind):
    files = ADAPTER | {"adapter_model.safetensors": bytes(LIMIT // 2)}
    assert gathered(tmp_path, {"Zoë": PACKERS[kind](files)}) == files


def test_a_zip_with_windows_separators_loads(tmp_path):
    assert gathered(tmp_path, {"a.zip": zip_of({"top\\": b""} | under("top\\", ADAPTER))}) == ADAPTER


@pytest.mark.parametrize("pack", [zip_of, tar_of])
@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "/escaped", "..\\escaped", "C:\\escaped"])
def test_paths_that_leave_the_folder_are_refused(tmp_path, pack, name):
    with pytest.raises(InvalidAdapter, match="leaves its folder"):
        gathered(tmp_path, {"upload": pack(ADAPTER | {name: b"x"})})
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["upload"]


def special(name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "config.json"
    return member


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_a_link_in_a_tar_is_refused_and_nothing_is_left(tmp_path, kind):
    with pytest.raises(InvalidAdapter, match=r"'tokenizer\.json' is a link"):
        gathered(tmp_path, {"a.tar": tar_of(ADAPTER, extra=special("tokenizer.json", kind))})
    assert not list((tmp_path / "out").iterdir())


def test_a_link_among_the_extras_is_ignored(tmp_path):
    archive = tar_of(ADAPTER, extra=special("wandb/latest-run", tarfile.SYMTYPE))
    assert gathered(tmp_path, {"a.tar": archive}) == ADAPTER


def test_a_link_in_a_zip_is_refused(tmp_path):
    staged = write(tmp_path / "staged", {"a.zip": zip_of(ADAPTER)})
    link = zipfile.ZipInfo("tokenizer.json")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(staged / "a.zip", "a") as archive:
        archive.writestr(link, "config.json")
    with pytest.raises(InvalidAdapter, match="is a link"):
        gather(staged, tmp_path / "out", LIMIT)


def test_links_are_followed_in_the_callers_own_folder_only(tmp_path):
    folder = write(tmp_path / "snapshot", ADAPTER)
    (folder / "tokenizer.json").symlink_to(write(tmp_path, {"blob": b"t"}) / "blob")
    assert adapter_files(folder)["tokenizer.json"].read_bytes() == b"t"
    with pytest.raises(InvalidAdapter, match="is a link"):
        gather(folder, tmp_path / "out", LIMIT)


def test_two_entries_of_one_name_are_refused(tmp_path):
    with pytest.raises(InvalidAdapter, match="more than once"):
        gathered(tmp_path, {"a.tar": tar_of(ADAPTER | {"./config.json": b"{}"})})


def patched_directory(archive: bytes, offset: int, value: int) -> bytes:
    patched = bytearray(archive)
    patched[archive.index(b"PK\x01\x02") + offset] = value
    return bytes(patched)


def test_an_encrypted_zip_is_refused(tmp_path):
    with pytest.raises(InvalidAdapter, match="encrypted"):
        gathered(tmp_path, {"a.zip": patched_directory(zip_of(ADAPTER), 8, 1)})


def test_an_unknown_compression_method_is_named(tmp_path):
    with pytest.raises(InvalidAdapter, match="deflate64"):
        gathered(tmp_path, {"a.zip": patched_directory(zip_of(ADAPTER), 10, 9)})


def test_extras_are_never_opened(tmp_path):
    archive = zip_of(ADAPTER | {"optimizer.pt": b"sound state"}, zipfile.ZIP_STORED)
    assert gathered(tmp_path, {"a.zip": archive.replace(b"sound state", b"wrong state")}) == ADAPTER


def test_the_limit_is_exact(tmp_path, sent):
    size = sum(map(len, ADAPTER.values()))
    assert gathered(tmp_path / "fits", sent(ADAPTER), size) == ADAPTER
    with pytest.raises(TooLarge, match=f"{size - 1:,}"):
        gathered(tmp_path / "over", sent(ADAPTER), size - 1)
