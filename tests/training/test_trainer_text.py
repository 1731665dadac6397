import gzip
import tracemalloc

import pytest
from trainer_runs import TINY

from halfstep import ConfigError
from halfstep.training.tasks.byte_lm import ByteLM
from halfstep.training.tasks.text import read_text

TEXT = "Déjà vu, naïve café.\n\nA second paragraph follows here.\n" * 20
FORMS = {
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "no last newline": TEXT[:-1].encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_of_a_file_gives_the_same_bytes(tmp_path, form):
    (tmp_path / "text").write_bytes(FORMS[form])
    assert read_text(tmp_path / "text") == TEXT.encode()


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_not_guessed_but_can_be_named(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    with pytest.raises(ConfigError, match=r"a\.txt .*task\.encoding="):
        read_text(tmp_path)
    assert read_text(tmp_path, encoding) == TEXT.encode()
    with pytest.raises(ConfigError, match=r"Unknown task\.encoding 'latin-one'"):
        read_text(tmp_path, "latin-one")


def test_a_folder_is_read_in_name_order_without_its_clutter(tmp_path):
    files = {"b/2.txt": "three", "b/1.txt": "two\n", "a.md": "one", "c": "", ".git/x": "\0", "Thumbs.db": "\0"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_text(tmp_path) == b"one\ntwo\nthree\n"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "has 0 bytes of text"),
        (b"\xef\xbb\xbf", "has 0 bytes of text"),
        (b"too short", r"has 10 bytes of text, and task\.context=64 needs at least 129"),
        (gzip.compress(TEXT.encode(), mtime=0), "is not utf-8 text"),
        (TEXT.encode() * 10 + b"\0", "holds NUL bytes"),
    ],
    ids=["empty", "only a BOM", "short", "gzip", "late NUL"],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, contents, cause):
    (tmp_path / "text").write_bytes(contents)
    with pytest.raises(ConfigError, match=cause):
        ByteLM(data=str(tmp_path / "text")).load_data()


def test_a_large_text_is_in_memory_once(tmp_path):
    size = (tmp_path / "text").write_bytes(FORMS["CRLF"] * 40_000)
    tracemalloc.start()
    try:
        training, held_out = ByteLM(data=str(tmp_path / "text")).load_data()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * size
    assert training.untyped_storage().data_ptr() == held_out.untyped_storage().data_ptr()
    assert training.untyped_storage().nbytes() < size


def test_awkward_paths_need_no_quotes_for_hydra(train, tmp_path):
    losses = set()
    for name in ["plain.txt", "mes données (2).txt", "l'été [v2] & co.txt", "a=b.txt"]:
        (tmp_path / name).write_bytes(FORMS["BOM"])
        losses.add(train(f"task.data={name}", into=tmp_path / f"résultats de {name}").summary["valid_loss"])
    assert len(losses) == 1


YAML = """\
defaults:
  - config
  - override optimizer: adamw
  - override precision: fp16
  - _self_

# réglages
optimization: {lr: 2e-3, clip_norm: "0.5"}
optimizer:
  adam_betas: (0.9, 0.98)
  adam_eps: 1E-6
  amsgrad: no
"""


def train_from_yaml(train, tmp_path, contents, **options):
    (tmp_path / "mine.yaml").write_bytes(contents)
    return train(f"--config-dir={tmp_path}", "--config-name=mine", base=TINY, **options)


@pytest.mark.parametrize("contents", [YAML.encode(), YAML.replace("\n", "\r\n").encode("utf-8-sig")], ids=["lf", "bom"])
def test_hand_typed_yaml_equals_the_command_line(train, tmp_path, contents):
    settings = ("optimizer=adamw", "precision=fp16", "optimization.lr=0.002", "optimization.clip_norm=0.5")
    expected = train(*settings, "optimizer.adam_betas=[0.9,0.98]", "optimizer.adam_eps=0.000001")
    assert train_from_yaml(train, tmp_path, contents).rows == expected.rows


def test_a_name_chooses_an_option_with_its_own_defaults_and_keys(train, tmp_path):
    named = b"defaults: [config, _self_]\noptimizer: {_name: sgd, momentum: 0.9}\n"
    assert train_from_yaml(train, tmp_path, named).rows == train("optimizer=sgd", "optimizer.momentum=0.9").rows
    adamw = train("optimizer=adamw").rows
    assert adamw != train().rows
    assert train("optimizer._name=adamw").rows == adamw
    (tmp_path / "base.yaml").write_text("defaults: [config, _self_]\noptimizer: {_name: adamw}\n")
    assert train_from_yaml(train, tmp_path, b"defaults: [base, _self_]\n").rows == adamw
    overruled = train(f"--config-dir={tmp_path}", "--config-name=base", "optimizer=lamb")
    assert overruled.rows == train("optimizer=lamb").rows


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (YAML.encode("utf-16"), "UTF-8"),
        (YAML.encode("latin-1"), "UTF-8"),
        (YAML.replace("  adam_eps", "\tadam_eps").encode(), "line 11"),
        (YAML.replace("2e-3", "'0,002'").encode(), "optimization.lr"),
        (YAML.replace("adam_eps", "adam_epsilon").encode(), "optimizer.adam_eps"),
        (YAML.replace("optimization:", "optimisation:").encode(), "Did you mean 'optimization'"),
        (YAML.encode() + b"optimization: {lr: 1}\n", "duplicate key optimization"),
        (b"defaults: [config, _self_]\noptimizer: adamw\n", "override optimizer"),
        (b"defaults: [config, _self_]\nprecision: bf16\n", "override precision"),
        (b"optimizer: adamw\n", "defaults: [config, _self_]"),
    ],
    ids=["utf-16", "latin-1", "tab", "comma", "key", "section", "twice", "optimizer", "precision", "no defaults"],
)
def test_a_mistake_in_yaml_is_named(train, tmp_path, contents, cause):
    message = train_from_yaml(train, tmp_path, contents, code=1).err
    assert cause in message and "Traceback" not in message
