import pytest

from vllm.fork.commands.report import CommandError
from vllm.parity import prompts


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return prompts.read(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_has_a_prompt_on_each_line(tmp_path, encoding, end):
    text = end.join(["Café: ", "", " ", '{"a":\u2028', ""])
    assert read(tmp_path, "p.txt", text.encode(encoding)) == ["Café: ", '{"a":\u2028']


def test_json_holds_texts_token_ids_and_objects(tmp_path):
    values = [rb'"a\nb"', b"[1, 2]", b'{"id": 7, "prompt": "c"}']
    expected = ["a\nb", [1, 2], "c"]
    assert read(tmp_path, "p.JSONL", b"\n".join(values)) == expected
    assert read(tmp_path, "p.json", b"[%s]" % b",".join(values)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "has 0 prompts"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2: not Unicode"),
        ("p.txt", b"PK\3\4\0\0", "not a text file"),
        ("p.jsonl", b'"fine"\n\n{"prompt": ', "line 3: not JSON"),
        ("p.jsonl", b'{"text": "a"}', 'line 1: expected .* "prompt"'),
        ("p.json", b'["fine", [1, true]]', "item 2: expected"),
        ("p.json", b'{"prompt": "a"}', "must hold a list"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, name, content, message):
    with pytest.raises(CommandError, match=message):
        read(tmp_path, name, content)
