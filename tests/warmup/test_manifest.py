import os
import re

import pytest
import torch

import cudnnfuse
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._ops import Activation
from cudnnfuse._planning.tuned import shipped_folder
from cudnnfuse._warmup import manifest
from tests.support.fakes import CPU, problem
from tests.support.problems import EVERY_KIND

ROW = """
[[problem]]
shape = [4, 8, 5, 3]
dtype = "bfloat16"
memory_format = "channels_last"
"""
CLEAN = "version = 1\n" + ROW
SHIPPED = [
    *("resnet18", "resnet50", "resnet101", "regnet_y_400mf"),
    *("mobilenet_v2", "efficientnet_b0", "densenet121"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.toml"


@pytest.fixture
def read(path):
    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return manifest.read_manifest(path, CPU)

    return read


@pytest.mark.parametrize("problems", [EVERY_KIND, EVERY_KIND[1::2], EVERY_KIND[::2]], ids=range(3))
def test_every_kind_of_problem_round_trips(path, problems):
    manifest.write_manifest(problems * 2, path, "two\nlines")
    assert sorted(manifest.read_manifest(path, CPU), key=repr) == sorted(problems, key=repr)


TYPED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "version 2": "version = 2\n" + ROW,
    "Windows-1252": f"# réseau\n{CLEAN}".encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "full width": CLEAN.replace("bfloat16", "\uff42\uff4616"),
    "CR": CLEAN.replace("\n", "\r"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "busy comments": CLEAN.replace("\n", f" # it's {'[{.' * 200} {'9' * 300}\n"),
    "repeated": CLEAN + ROW + ROW.replace("bfloat16", "bf16"),
    "no version": ROW,
    "single brackets": CLEAN.replace("[[problem]]", "[problem]"),
    "inline": 'problems = [{shape = [4, 8, 5, 3], dtype = "bf16", memory_format = "nhwc"}]',
    **{
        typed: CLEAN.replace(clean, typed)
        for clean, spellings in {
            "bfloat16": ["bf16", "BFloat16", "torch.bfloat16", " BF16 "],
            "channels_last": ["NHWC", "channels-last", "torch.channels_last", "Channels Last"],
            "memory_format": ["memory-format", "MemoryFormat"],
            "[4, 8, 5, 3]": ['"4x8x5x3"', '"(4, 8, 5, 3)"', '["4", "8", "5", "3"]'],
        }.items()
        for typed in spellings
    },
}


@pytest.mark.parametrize("content", TYPED.values(), ids=TYPED)
def test_a_manifest_as_people_type_it_reads_like_a_clean_one(read, content):
    assert read(content) == [problem("forward"), problem("backward")]


def test_an_activation_may_be_any_expression(read, path):
    written_out = Activation("x * sigmoid(1.702 * x)")
    problems = read(ROW + 'activation = "x*sigmoid(x)"\ninput_activation = "x*sigmoid(1.702*x)"')
    assert problems[0] == problem(activation=Activation("silu"), input_activation=written_out)
    manifest.write_manifest(problems, path, "")
    assert manifest.read_manifest(path, CPU) == problems


def test_the_flags_of_version_1_are_no_keys_of_version_2(read):
    with pytest.raises(InputError, match="unknown key 'two_gradients'"):
        read(f"version = 2\n{ROW}two_gradients = true")


def test_a_shape_that_is_dense_in_both_formats_gives_the_problem_of_a_call(read):
    row = ROW.replace("5, 3", "1, 1").replace("channels_last", "NCHW")
    call = cudnnfuse.plan_for(torch.randn(4, 8, 1, 1, dtype=torch.bfloat16))
    assert read(row)[0] == call._problem


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW.replace("dtype", "dtyp"), "unknown key 'dtyp'; did you mean 'dtype'?"),
        (ROW.replace("bfloat16", "bfloat61"), "'bfloat61'; did you mean 'bfloat16'?"),
        (ROW.replace('"bfloat16"', "16"), "dtype 16; choose from bfloat16, float16"),
        (ROW + 'DType = "fp16"', "dtype is given twice"),
        (ROW.replace("memory_format", "#"), "memory_format is missing"),
        (ROW.replace("[4,", "[0,"), "shape: expected a whole number from 1"),
        (ROW.replace("[4,", "[true,"), "got True"),
        (ROW.replace("[4,", "[1.000,"), "no decimal point"),
        (ROW.replace("[4, 8, 5, 3]", '"1,024 x 8"'), "no thousands separator"),
        (ROW.replace("[4, 8, 5, 3]", "[4]"), "expected 2 to 5 sizes"),
        (ROW.replace("[4, 8, 5, 3]", "[1, 8]"), "more than 1 value per channel"),
        (ROW.replace("[4, 8,", "[4000000, 8000000,"), "more than 2**40 elements"),
        (ROW + 'activation = "rellu"', "did you mean 'relu'?"),
        (ROW + 'activation = "x +"', "activation: 'x +' is not an expression"),
        (ROW + 'activation = "open(x)"', "is no operand, number or known function"),
        (ROW + 'activation = "x > 0"', "is a condition"),
        (ROW + 'activation = "' + "x+" * 100 + 'x"', "more than 250 characters"),
        (ROW + 'outputs = ["slice", "full"]', "outputs must be 'full' once or twice"),
        (ROW + 'outputs = ["full", "pool_input"]', "outputs must be"),
        (ROW + 'outputs = "full"', "outputs: expected a list"),
        (ROW + 'residual_position = "before_norm"', "needs a plain residual"),
        (ROW + 'input_activation = "relu"\nstage = "apply"', "input_activation needs"),
        (ROW + "input_slope = 0.2", "input_slope does not apply"),
        (ROW + "slope = 0.2", "slope does not apply"),
        (ROW + 'activation = "LeakyReLU"\nslope = nan', "slope: expected a finite number"),
        (ROW + 'op = "bn_stats"\nresidual = "plain"', "residual does not apply"),
        (ROW + 'op = "bn_finalize"', "needs the shape [1, channels]"),
        (ROW + 'op = "resnet_unit"', "convolution is missing"),
        (ROW + 'direction = "forward"\ntwo_gradients = true', "does not apply to a forward"),
        (ROW + 'stage = "sums"', "needs direction 'backward'"),
        (ROW + "alignment = 3", "alignment must be"),
        (ROW + "max_pool = { size = 9 }", "larger than the padded input"),
        (ROW + "max_pool = { size = 2, padding = 2 }", "more than half"),
        (ROW + "max_pool = { size = 2, strides = 2 }", "max_pool: unknown key 'strides'; did you"),
        (ROW + "max_pool = { size = 2 }\nresidual = true", "max_pool needs"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_row_is_refused_with_its_place(read, path, row, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(CLEAN + row)
    assert str(caught.value).startswith(f"{path}: problem 2 (line 8): ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no [[problem]]"),
        ("version = 3\n" + ROW, "version 3 needs a later cudnnfuse"),
        ("version = 3\nnetworks = []", "version 3 needs a later cudnnfuse"),
        (CLEAN.replace("problem", "probelm"), "did you mean 'problem'?"),
        ("problem = 3", "expected [[problem]] tables"),
        ("problem = [3]", "problem 1: expected a table"),
        (CLEAN.replace('"bfloat16"', "bf16"), "line 5, column 9): 'dtype = bf16'"),
        ("a = " + "[" * 5000, "line 1: brackets may be nested at most 16 deep"),
        ('["at line 99"]\n' * 2, "twice (at line 2, column 14): '[\"at line 99\"]'"),
        (ROW.replace("3]", "3") * 20, "Unclosed array (at line 4"),
        (CLEAN + "op = [", "not valid TOML: Invalid value (at end of document)"),
        (b"\x00\x01\x02", "not a text file"),
        (CLEAN.encode("utf-16-le"), "save it as UTF-8"),
        (CLEAN.encode("utf-32"), "save it as UTF-8"),
        (CLEAN.replace(" ", "\u00a0").encode("cp1252"), "save it as UTF-8"),
        (CLEAN + "#" * manifest.MAX_BYTES, "at most 1,048,576 bytes"),
        ("[[problem]]\n" * (manifest.MAX_ROWS + 1), "at most 4,096 rows"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_in_one_line(read, path, content, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(content)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)


LONG_KEY = ".".join("a" * 40_000)
COSTLY = {
    "dotted key": (f"{LONG_KEY} = 1", "4 dotted parts"),
    "spaced and quoted key": (" . ".join(['"]"', "'='"] * 20_000) + " = 1", "4 dotted parts"),
    "header": (f"[{LONG_KEY}]", "4 dotted parts"),
    "header of rows": (f"[[{LONG_KEY}]]", "4 dotted parts"),
    "inline key": (f"op = {{ {LONG_KEY} = 1 }}", "4 dotted parts"),
    **{
        f"key after {text}": (f"op = {{ a = {text}, {LONG_KEY} = 1 }}", "4 dotted parts")
        for text in ('"#"', r'"\"#"', r"'\'", '"""#""""', "'''#'''''", r'"""\"""#"""', '""')
    },
    "arrays": ("op = " + "[" * 400 + "]" * 400, "16 deep"),
    "tables": ("op = " + "{a.b.c.d = " * 300 + "1" + "}" * 300, "16 deep"),
    "decimal": ("alignment = " + "9" * 500_000, "256 characters"),
    "hexadecimal": ("alignment = 0x" + "f" * 500_000, "256 characters"),
    "fraction": ("slope = 0." + "1" * 500_000, "256 characters"),
    "combining marks": ('op = "a' + "\u0301\u0316" * 200_000 + '"', "256 characters"),
    "open quotes": ('op = """' + r'\"""' * 200_000, "256 characters"),
}


@pytest.mark.parametrize(("line", "limit"), COSTLY.values(), ids=COSTLY)
def test_a_costly_line_is_refused_before_it_is_parsed(cli, path, monkeypatch, line, limit):
    parsed, loads = [], manifest.tomllib.loads
    monkeypatch.setattr(manifest.tomllib, "loads", lambda text: loads(parsed.append(text) or text))
    path.write_text(CLEAN + line, encoding="utf-8")
    run = cli("warmup", path, "--dry-run")
    assert run.code == 2
    assert re.fullmatch(f"cudnnfuse: error: .*: line 7: .* at most {limit}: .{{,60}}\n", run.err)
    assert parsed == [CLEAN.removesuffix("\n")]


def test_the_deepest_spellings_of_a_row_are_within_the_limits(read):
    keys = ["shape = [4, 8, 5, 3]", 'dtype = "bf16"', 'memory_format = "nhwc"']
    inline = read(f"problem = [{{ {', '.join(keys)}, max_pool = {{ size = [2, 2] }} }}]")
    dotted = read("".join(f"problem.{key}\n" for key in [*keys, "max_pool.size = 2"]))
    assert inline == dotted == read(ROW + "[problem.max_pool]\nsize = 2")


def test_the_most_rows_are_read(read):
    rows = [ROW.replace("[4,", f"[{batch + 1},") for batch in range(manifest.MAX_ROWS)]
    assert len(read("".join(rows))) == 2 * manifest.MAX_ROWS


def test_each_lone_carriage_return_ends_a_line(read):
    with pytest.raises(InputError, match=r"problem 1 \(line 1000001\)"):
        read("\r" * 1_000_000 + "[[problem]]")


def test_a_recorded_run_is_saved(path):
    input = torch.randn(4, 8, 5, 3, requires_grad=True)
    with cudnnfuse.record() as plans:
        cudnnfuse.apply_bn(torch.nn.BatchNorm2d(8), input, residual=input).sum().backward()
        cudnnfuse.bn_stats(input).var.sum().backward()
    cudnnfuse.save_manifest(plans, str(path))
    assert manifest.read_manifest(path, CPU) == [plan._problem for plan in plans]


def test_a_failed_save_leaves_the_old_manifest(path, monkeypatch):
    def fill_disk(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text(CLEAN)
    with pytest.raises(ValueError, match="no problem to write"):
        cudnnfuse.save_manifest([], path)
    with pytest.raises(TypeError, match=r"record\(\)"):
        cudnnfuse.save_manifest(str(path), [])
    many = [problem(shape=(batch, 8)) for batch in range(2, manifest.MAX_ROWS + 3)]
    with pytest.raises(ValueError, match="4,097 rows do not fit"):
        manifest.write_manifest(many, path, "")
    monkeypatch.setattr(os, "fsync", fill_disk)
    with pytest.raises(OSError, match=r"No space.*job\.toml"):
        manifest.write_manifest([problem()], path, "")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == CLEAN


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_manifests_hold_both_directions_of_both_batch_sizes(name):
    problems = manifest.read_manifest(manifest.find_manifest(name), CPU)
    found = {(each.shape[0], each.direction) for each in problems if each.op != "bn_finalize"}
    assert found == {(size, way) for size in (32, 256) for way in ("forward", "backward")}


def test_shipped_manifests_are_found_by_any_spelling():
    names = ["ResNet-50", "resnet50.toml", "plans/resnet50"]
    assert set(map(manifest.find_manifest, names)) == {shipped_folder() / "resnet50.toml"}
    with pytest.raises(InputError, match=r"resnet5: no such file.*did you mean 'resnet50'"):
        manifest.find_manifest("resnet5")
