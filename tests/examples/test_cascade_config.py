"""The cascade's JSON config is read as people save it, and mistakes in it are named."""

import re
import runpy
from dataclasses import fields

import pytest

from tests.launch import ROOT

EXAMPLES = ROOT / "examples"
read_config = runpy.run_path(str(EXAMPLES / "cascade_config.py"))["read_config"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    text = '{\n"caption": "{} à vendre, 写真 👗",\n"steps": 1e5,\n"learning_rate": 1\n}\n'
    (path := tmp_path / "config.json").write_text(text, encoding, newline=newline)
    config = read_config(path)
    assert (config.caption, config.learning_rate) == ("{} à vendre, 写真 👗", 1)
    assert repr(config.steps) == "100000"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"batchsize": 4}', '"batchsize" is not a setting. Did you mean "batch_size"?'),
        (b'{"unet": 1, "unet": 2}', '"unet" is given twice'),
        (b'{"unet": 3}', '"unet" must be 1 or 2'),
        (b'{"fp16": "false"}', '"fp16" must be true or false, not "false"'),
        (b'{"steps": true}', '"steps" must be a whole number'),
        (b'{"steps": 2.5}', '"steps" must be a whole number'),
        (b'{"max_batch_size": 0}', '"max_batch_size" must be a whole number from 1 up'),
        (b'{"learning_rate": NaN}', '"learning_rate" must be a number above 0'),
        (rb'{"checkpoint_path": "C:\runs\new"}', r"write a backslash as \\"),
        (b'{"caption": "a photo"}', '"caption" must hold {}'),
        ('{"caption": "{} à vendre"}'.encode("cp1252"), "Save the file as UTF-8"),
        (b'{\n"unet": 1 // the base\n}', "line 2, column 11 is not valid JSON"),
        (b"[]", "must hold one object"),
        (b"", "the file is empty"),
        (None, "No such file"),
    ],
)
def test_mistakes(tmp_path, content, message):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"config.json: .*{re.escape(message)}"):
        read_config(path)


def test_the_readme_lists_every_key_and_every_example():
    readme = (EXAMPLES / "README.md").read_text()
    for field in fields(read_config(EXAMPLES / "cascade.json")):
        assert f"| `{field.name}` |" in readme
    for script in EXAMPLES.glob("*.py"):
        assert f"({script.name})" in readme
