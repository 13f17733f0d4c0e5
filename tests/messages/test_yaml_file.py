import pytest
from msgspec import Struct

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.yaml_file import MAX_YAML_BYTES, read_yaml
from orts_worker.messages.yaml_types import convert

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "file.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_yaml(path)

    return read


def test_scalars_keep_their_spelling(read):
    words = ["on", "off", "no", "1", "007", "1e3", "1.10", "null", "2027-01-04", "1:30"]
    assert read(f"1: [{', '.join(words)}]\nempty:\nquoted: ''") == {"1": words, "empty": None, "quoted": ""}


def test_own_keys_beat_merged_ones_and_earlier_merges_beat_later(read):
    tree = read("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: {'<<': 4}")
    assert tree["c"] == {"x": "3", "y": "1", "z": "2"}
    assert tree["d"] == {"<<": "4"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(read, encoding):
    assert read("---\r\na: é\r\n---\r\n".encode(encoding)) == {"a": "é"}


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: the key 'a' appears twice"),
        ("a:\n\tb: 1", "line 2: .*not tabs"),
        ("a: 1\nb:\xa02\nc: 3", "from line 2.*no-break space"),
        ("a: [1, 2\nb: 3", "line 2: .*from line 1"),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("a: &a [*a]", r"line 1: \*a names no anchor"),
        ("a: {<<: text}", "merges a mapping"),
        ("[a]: 1", "a key must be text"),
        ("a: [!beta x]", "quote it"),
        (b"a: 1\nb: caf\xe9 x", "line 2: .*UTF-8"),
        pytest.param("- " * 100_000, "nested deeper", id="deep"),
        pytest.param(BOMB, "with aliases written out", id="bomb"),
        pytest.param(b"#" * (MAX_YAML_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_errors_name_the_line_and_the_cause(read, content, error):
    with pytest.raises(InvalidInput, match=error):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*No such file"):
        read_yaml(tmp_path / "absent.yaml")


class Shape(Struct, rename="kebab"):
    unit_path: str | list[str]
    sizes: dict[str, int] = {}
    strict: bool = True


def test_convert_follows_the_type():
    tree = {"unit-path": ["1", "no"], "sizes": {"1": "007"}, "strict": "No"}
    assert convert(tree, Shape) == Shape(["1", "no"], {"1": 7}, False)


@pytest.mark.parametrize(
    ("tree", "error"),
    [
        ({}, "f: unit-path is missing"),
        ({"unit_path": "a"}, "f: unknown key 'unit_path'; did you mean 'unit-path'?"),
        ({"zzz": "a"}, "f: unknown key 'zzz'; the keys are unit-path, sizes, strict"),
        ({"unit-path": {}}, "f: unit-path: expected text or a list such as [a, b], not a mapping"),
        ({"sizes": {"a": "1.5"}}, "f: sizes: 'a': expected a whole number, not '1.5'"),
    ],
)
def test_convert_explains_itself(tree, error):
    with pytest.raises(InvalidInput) as raised:
        convert(tree, Shape, "f")
    assert str(raised.value) == error
