"""Data files as people save them: read exactly, or refused with the place and the cause."""

import contextlib
import csv
import datetime
import gzip
import io
import json
import random
import re
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samerun.data.inputs import open_input
from samerun.data.tables import Dropped, ReadOptions, open_table
from samerun.data.text import read_lines
from samerun.errors import DataError

NAMES = ["text", "label"]
ROWS = [("房间很干净，服务也不错", "1"), ("NA", "0"), ("null", "1"), ("价格太贵了", "0"), ("", "1")]
PLAIN = "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)


@pytest.fixture
def save(tmp_path):
    def save(content, name="a.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def read(path, columns=NAMES, **options):
    return [row.cells for row in open_table(path, columns, ReadOptions(**options)).rows()]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def edited(book, old, new):
    """The workbook with a change to its first sheet's XML."""
    with zipfile.ZipFile(io.BytesIO(book)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("sheet1.xml"):
                content, changes = re.subn(old, new, content)
                assert changes
            target.writestr(name, content)
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]
SAVED = {
    "plain.csv": PLAIN,
    "bom.csv": PLAIN.encode("utf-8-sig"),
    **{f"{code}.csv": PLAIN.encode(code) for code in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030")},
    "crlf.csv": PLAIN.replace("\n", "\r\n"),
    "crcrlf.csv": PLAIN.replace("\n", "\r\r\n"),
    "cr.csv": PLAIN.replace("\n", "\r"),
    "semicolons.csv": PLAIN.replace(",", ";"),
    "spaced.csv": PLAIN.replace(",", ", "),
    "sep.csv": "sep=:\n" + PLAIN.replace(",", ":"),
    "tabs.csv": PLAIN.replace(",", "\t"),
    "tabs.txt": PLAIN.replace(",", "\t"),
    "commas.tsv": PLAIN,
    "commas.txt": PLAIN,
    "commas.xlsx": PLAIN,
    "title.csv": "Hotel reviews\n\n" + PLAIN,
    "padded-title.csv": "Hotel reviews,\n,\n" + PLAIN,
    "metadata.csv": "Exported,2024-05-01\nBy,Ann\n\n" + PLAIN,
    "case.csv": PLAIN.replace("text,label", " Text ,LABEL"),
    "trailing-columns.csv": PLAIN.replace("\n", ",,\n"),
    "blank-rows.csv": PLAIN.replace("\nNA", "\n\n , \nNA") + "\n\n",
    "joined.csv": PLAIN.replace("\nNA", "\n\ufefftext,label\nNA"),
    "packed.CSV.gz": gzip.compress(PLAIN.encode("gb18030"), mtime=0),
    "lines.jsonl": "".join(json.dumps(row) + "\n" for row in OBJECTS),
    "lines.txt": "".join(json.dumps(row) + "\n" for row in OBJECTS),
    "array.json": json.dumps(OBJECTS),
    "trailing-comma.json": json.dumps(OBJECTS, indent=2).replace("}\n]", "},\n]"),
    "indented.json": json.dumps(OBJECTS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "lists.jsonl": "\n".join(map(json.dumps, [NAMES, *ROWS])),
    "table.parquet": parquet(text=[text or None for text, _ in ROWS], label=[float(label) for _, label in ROWS]),
    "book.xlsx": workbook(empty=[], data=[["Reviews"], [], NAMES, *[(text, float(label)) for text, label in ROWS]]),
    "book.csv": workbook(data=[NAMES, *ROWS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_reads_the_same(save, name):
    path = save(SAVED[name], name)
    assert read(path) == ROWS
    assert read(path, [0, 1]) == ROWS


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("a,b\nfine,1\nbad,0\n", "fine"),
        ("good,1\nfine,1\nbad,0\n", "good"),
        ("good,NA\nfine,1\ngood,0\n", "good"),
        ("good,pos\nbad,neg\nfine,pos\n", "good"),
        ("good text,1\nfine,1\n", "good text"),
        ("text 1,a\ntext 2,b\n", "text 1"),
        ("review,sentiment\ngood,pos\nbad,neg\n", "good"),
        ("评论,标签\n很好,正面\n很差,负面\n", "很好"),
        ("0,1\ngood,1\nbad,0\n", "good"),
        ("The room was clean and quiet.,rare\ngood,pos\nfine,pos\n", "The room was clean and quiet."),
        ("My reviews\ngood,1\nbad,0\n", "good"),
        ("unlabelled,\ngood,1\nbad,0\n", "unlabelled"),
        ("My reviews,\n,\ngood,1\nbad,0\n", "good"),
        ("My reviews,,\ngood,a,1\nbad,b,0\n", "good"),
        ("q1,q2\n" + "how do I get there,yes\n" * 20, "how do I get there"),
        ("good;0,5\nbad;1,5\n", "good"),
    ],
)
def test_a_header_is_told_from_a_row(save, content, first):
    assert read(save(content), [0, 1])[0][0] == first


@pytest.mark.parametrize("content", ["apple,fruit\noak,tree\n", "What a lovely place to stay,unknown\nbad,0\nok,1\n"])
def test_an_unclear_first_row_is_a_question(save, content):
    path = save(content)
    with pytest.raises(DataError, match=r"line 1: .* could be a header.*data\.header"):
        read(path, [0, 1])
    assert len(read(path, [0, 1], header=False)) == content.count("\n")
    assert len(read(path, [0, 1], header=True)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "texts",
    [
        ['"Pure" means simple', "plain"],
        ['"never closed', "plain", "more"],
        ['"opens here', "plain", 'closes here"'],
        ['"A whole saying"', "plain", "more"],
        ['"a ""b"""', 'a 5" disk'],
        ['"a ""b"""', *["plain"] * 2000],
    ],
)
def test_bare_quotes_in_tsv_are_text(save, texts):
    path = save("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv")
    assert read(path, ["text"]) == [(text,) for text in texts]


@pytest.mark.parametrize("columns", [NAMES, NAMES[::-1]])
@pytest.mark.parametrize(
    ("text", "quoting"),
    [('say "hi"', csv.QUOTE_MINIMAL), ("a\nb", csv.QUOTE_MINIMAL), ("a\tb", csv.QUOTE_MINIMAL), ("a", csv.QUOTE_ALL)],
)
def test_quoted_tsv_is_unquoted(save, text, quoting, columns):
    writer = csv.DictWriter(file := io.StringIO(), columns, delimiter="\t", quoting=quoting)
    writer.writeheader()
    writer.writerows([{"text": "plain", "label": 0}] * 300 + [{"text": text, "label": 1}])
    assert read(save(file.getvalue(), "a.tsv"))[299:] == [("plain", "0"), (text, "1")]


def test_doubtful_tsv_quotes_are_pointed_out_and_can_be_overruled(save):
    path = save('text\tlabel\nplain\t0\n"saying"\t1\n', "a.tsv")
    assert "line 3 are kept as text" in open_table(path, NAMES).describe()
    assert read(path, quoting=True)[1] == ("saying", "1")


TRADITIONAL = "text,label\n這家飯店的房間很乾淨，服務態度也不錯,1\n價格太貴了,0\n"
LATE = b"text,label\n" + b"x" * 600_000 + b",1\n"
REFUSED = {
    "unclosed.csv": ('text,label\nok,1\n"oops,0\nmore,1\n', "line 3: a quote in '\"oops,0' is never closed"),
    "reopened.csv": ('text,label\n"oops,0\nmore,1\n"a, b",1\n', "line 2: a quoted cell runs on for 3 lines"),
    "swallowed.csv": ('text,label\n"oops,0\nmore,1\n5 inch",1\n', "line 2: .* looks like 2 more rows"),
    "swallowed-last.csv": ('label,text\npos,"oops\nneg,more\npos,5"\n', "line 2: .* looks like 2 more rows"),
    "long.csv": ("text,label\nok,1\nwell, fine,0\nok,1\n", "line 3: this row has 3 cells, but the header has 2"),
    "short.csv": ("text,label\nok,1\nbroken\nok,1\n", "line 3: this row has 1 cell,"),
    "twice.csv": ("text,text ,label\na,b,1\n", "columns 0 and 1 are each named 'text'"),
    "typo.csv": ("texts,label\na,1\n", r"no column 'text'\. Did you mean 'texts'\? Its columns are 'texts', 'label'"),
    "header.csv": ("text,label\n\n", "a header but no rows"),
    "empty.csv": ("", "is empty"),
    "blank.csv": ("\ufeff\n \n", "has no rows"),
    "pointer.csv": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "old.xlsx": (b"\xd0\xcf\x11\xe0" + bytes(100), r"old \.xls"),
    "binary.csv": (random.Random(0).randbytes(2000), "is not text"),
    "cut.csv.gz": (gzip.compress(PLAIN.encode())[:-12], "cut short"),
    "cut.parquet": (SAVED["table.parquet"][:-20], "cannot be read as Parquet"),
    "cut.xlsx": (SAVED["book.xlsx"][:-200], "cannot be read as an xlsx"),
    "late.csv": (PLAIN.encode() + LATE[11:] + "价格,0\n".encode("gbk"), "line 8: this is not valid UTF-8"),
    "mixed.csv": (PLAIN.encode("gbk") + LATE[11:] + "价格太贵了,0\n".encode(), "line 8: this is not valid GB18030"),
    "damaged.csv": (PLAIN.encode().replace(b"NA", b"N\xe9"), "line 3: this is not valid UTF-8"),
    "western.csv": ("text,label\nillégal,1\n".encode("cp1252"), r"line 2: .*data\.encoding.*cp1252"),
    "after-quote.csv": ('text,label\nok,1\n"a" b,1\n', "line 3: a quoted cell is followed by text"),
    "late.json": (b'[{"text": "a", "label": 1},\n' + b" " * 600_000 + b'\n"\xff"]', "line 3: this is not valid UTF-8"),
    "key-twice.json": ('[\n{"text": "a", "text": "b", "label": 1}]', "line 2: .*'text' is repeated"),
    "surrogate.json": ('[\n{"text": "a\\ud83d", "label": 1}]', "line 2: .*half of a character"),
    "escape.json": ('[\n{"text": "C:\\data", "label": 1}]', "line 2: .*Invalid .escape"),
    "broken.jsonl": ('{"text": "a", "label": 1}\n{"text": "b",\n', "line 2: this is not valid JSON"),
    "cut.json": ('[\n{"text": "a", "label": 1},\n{"text": "b", "label": 1}', "line 3: .*Unterminated list"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: .*nested too deeply"),
    "key-twice.jsonl": ('{"text": "a", "text": "b", "label": 1}', "line 1: .*'text' is repeated"),
    "list.jsonl": ('{"text": ["a"], "label": 1}', "line 1: column 'text' holds .* a list"),
    "by-column.json": ('{"text": {"0": "a"}, "label": {"0": 1}}', "column 'text' holds .* an object"),
    "surrogate.jsonl": ('{"text": "a\\ud83d", "label": 1}', "line 1: .*half of a character"),
    "formula.xlsx": (workbook(data=[NAMES, ["a", "=1+1"]]), "row 2: column 'label' .* never calculated"),
    "error.xlsx": (workbook(data=[NAMES, ["#REF!", 1]]), "row 2: column 'text' .* spreadsheet error"),
    "sheets.xlsx": (workbook(train=[NAMES, *ROWS], test=[NAMES, *ROWS]), r"\['train', 'test'\]\. .*data\.sheet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_malformed_or_ambiguous_is_refused_with_its_cause(save, name):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=cause) as error:
        read(save(content, name))
    assert name in str(error.value)


def test_a_wrong_path_or_column_number_is_explained(save, tmp_path):
    path = save(PLAIN, "train.csv")
    with pytest.raises(DataError, match="is a folder"):
        read(tmp_path)
    with pytest.raises(DataError, match=r"Did you mean 'train\.csv'"):
        read(tmp_path / "trian.csv")
    with pytest.raises(DataError, match=r"no column 2\. It has 2 columns, numbered 0 to 1"):
        read(path, [2])


def test_two_possible_delimiters_are_a_question(save):
    path = save("red;blue,1\ngreen;pink,0\n")
    with pytest.raises(DataError, match=r"data\.delimiter"):
        read(path, [0, 1])
    assert read(path, [1], delimiter=",") == [("1",), ("0",)]


def test_settings_overrule_detection(save):
    assert read(save(TRADITIONAL.encode("big5")), encoding="big5")[1] == ("價格太貴了", "0")
    assert read(save(TRADITIONAL), encoding="big5")[1] == ("價格太貴了", "0")
    assert read(save('"a\n\n' + PLAIN), skip_rows=2) == ROWS
    assert read(save('text,label\n"a,0\nb",1\n'), quoting=True) == [("a,0\nb", "1")]
    assert read(save('text,label\n"a,0\n'), quoting=False) == [('"a', "0")]
    assert read(save("a,b\nc\n"), [0], format="text") == [("a,b",), ("c",)]
    book = save(workbook(train=[NAMES, *ROWS], test=[NAMES, ROWS[0]]), "a.xlsx")
    assert read(book, sheet="Test") == read(book, sheet=1) == ROWS[:1]


@pytest.mark.parametrize(
    ("encoding", "text", "shown"),
    [
        ("gbk", "价格太贵了", "GB18030"),
        ("big5", "這家飯店的房間很乾淨", "BIG5HKSCS"),
        ("euc_kr", "방이 깨끗합니다", "CP949"),
        ("shift_jis", "部屋はとてもきれいでした。朝食も美味しく、また利用したいと思います。", "CP932"),
    ],
)
@pytest.mark.parametrize("english_rows", [0, 200])
def test_an_east_asian_encoding_is_detected_and_named(save, encoding, text, shown, english_rows):
    path = save(("text,label\n" + "The room was clean and quiet.,1\n" * english_rows + f"{text},0\n").encode(encoding))
    assert read(path)[-1] == (text, "0")
    assert shown in open_table(path, NAMES).describe()


def test_the_encoding_setting_overrules_the_detected_one(save):
    assert read(save("text,label\nillégal,1\n".encode("cp1252")), encoding="cp1252") == [("illégal", "1")]
    also_valid_utf8 = save("text,label\n一直,1\n".encode("gbk"))
    assert read(also_valid_utf8) != read(also_valid_utf8, encoding="gbk") == [("一直", "1")]
    for unicode in ("utf-8-sig", "utf-16"):
        assert read(save(PLAIN.encode(unicode)), encoding="gbk") == ROWS
    assert read(save(PLAIN.encode("utf-16-be")), encoding="utf-16") == ROWS


def test_gb18030_is_found_far_into_a_file_and_in_traditional_characters(save):
    assert read(save(LATE + "价格太贵了😀,0\n".encode("gb18030")))[1] == ("价格太贵了😀", "0")
    assert read(save(TRADITIONAL.encode("gb18030")))[1] == ("價格太貴了", "0")


@pytest.mark.parametrize(
    "text", ["a\u2028b\x85c\x0cd", "a\rb", "\0a\0", 'a 5" disk', " padded ", "x" * 300_000], ids=len
)
def test_odd_text_in_an_unquoted_cell_is_kept(save, text):
    assert read(save(f"text,label\n{text},1\nnext,0\n")) == [(text, "1"), ("next", "0")]
    assert read(save(f'text,label\n{text},"1"\nnext,0\n')) == [(text, "1"), ("next", "0")]


def test_spaces_after_a_closing_quote_are_dropped_and_other_spaces_kept(save):
    path = save('text,label\n"a" ,"1"\t\n"b"" ,c"  ,0\n5" ,1\n"d"" \n"" ,e" ,0\n')
    assert read(path) == [("a", "1"), ('b" ,c', "0"), ('5" ', "1"), ('d" \n" ,e', "0")]


@pytest.mark.xfail(strict=True, reason="these UTF-8 bytes are also valid GB18030, and a file has one encoding")
def test_a_short_utf8_line_in_a_gb18030_file_is_refused(save):
    with pytest.raises(DataError, match="line 8"):
        read(save(PLAIN.encode("gbk") + LATE[11:] + "价格太贵,0\n".encode()))


def test_plain_text_has_a_row_per_line(save):
    path = save('text\r\n"Well, yes\r\n\r\nNo, thanks\tthough'.encode("utf-16"), "a.txt")
    assert read(path, [0]) == [("text",), ('"Well, yes',), ("No, thanks\tthough",)]
    assert list(read_lines(path)) == [(1, "text"), (2, '"Well, yes'), (3, ""), (4, "No, thanks\tthough")]


def test_commas_in_one_column_of_prose_are_not_delimiters(save):
    lines = ["Well, it was a fine day.", "No, it was not so fine."]
    assert read(save("\n".join(lines), "a.tsv"), [0]) == [(line,) for line in lines]


def test_a_line_of_totals_is_dropped_but_the_word_alone_is_not(save):
    table = open_table(save("text,label,score\nTotal,1,2\nTotal,,\nTotal,,2\n"), NAMES)
    assert [row.line for row in table.rows()] == [2, 3]
    assert table.dropped == {"totals": Dropped(1, (4,))}


def test_json_values_become_text(save):
    values = {"1": "1", "1.0": "1", "0.25": "0.25", "true": "true", "null": "", "NaN": "", '"null"': "null"}
    lines = [f'{{"label": {value}, "tags": ["é", 1]}}' for value in values]
    table = open_table(save("\n".join([*lines, '{"LABEL": 7}', '{"tags": 1}']), "a.jsonl"), ["label"])
    rows = list(table.rows())
    assert [row.cells[0] for row in rows] == [*values.values(), "7", ""]
    assert (table.names, rows[0].everything) == (("label", "tags"), ["1", '["é", 1]'])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_json_array_keeps_its_line_numbers_and_takes_what_python_writes(save, end):
    rows = [{"text": "😀", "label": float("nan")}, {"text": "b", "label": 10**30}]
    table = open_table(save(json.dumps(rows, indent=1).replace("\n", end), "a.json"), NAMES)
    assert [(row.line, row.cells) for row in table.rows()] == [(2, ("😀", "")), (6, ("b", str(10**30)))]


def test_half_a_character_in_an_unused_column_of_a_json_array_is_ignored(save):
    rows = [{"text": "😀", "label": 1, "title": "cut \ud83d"}, {"text": "\\ud83d", "label": 0, "title": "\ude00"}]
    assert read(save(json.dumps(rows), "a.json")) == [("😀", "1"), ("\\ud83d", "0")]


@pytest.mark.parametrize("shift", range(5))
def test_json_escapes_may_cross_the_end_of_a_block(save, shift):
    text = "x" * shift + '\\"y' * 30_000
    assert read(save(json.dumps([{"文本": text}]), "a.json"), ["文本"]) == [(text,)]


def test_a_key_may_first_appear_late(save):
    path = save('{"text": "a"}\n' * 500 + '{"text": "b", "label": 1}\n', "a.jsonl")
    assert read(path)[499:] == [("a", ""), ("b", "1")]


def test_typed_cells_read_as_they_are_shown(save):
    day = datetime.datetime(2024, 5, 1)
    book = workbook(
        notes=[["About this file"]],
        data=[["text", "label", "note"], [day, 0.1 + 0.2, "=A1"], ["a_x000D_b", True], ["short"]],
    )
    assert read(save(book, "a.xlsx")) == [("2024-05-01", "0.3"), ("a\rb", "true"), ("short", "")]
    columns = parquet(text=pyarrow.array([day], pyarrow.timestamp("ns")), label=pyarrow.array([0.1], pyarrow.float32()))
    assert read(save(columns, "a.parquet")) == [("2024-05-01", "0.1")]


def test_a_formula_gives_its_stored_result_and_a_false_size_loses_no_rows(save):
    book = workbook(data=[NAMES, ["a", 0], ["b", "=1+1"], ["c", 1]])
    book = edited(edited(book, rb"<v ?/>|<v></v>", b"<v>2</v>"), b"A1:B4", b"A1:A1")
    assert read(save(book, "a.xlsx")) == [("a", "0"), ("b", "2"), ("c", "1")]


@pytest.mark.parametrize(("name", "package"), [("table.parquet", "pyarrow"), ("book.xlsx", "openpyxl")])
def test_a_missing_package_gives_the_install_command(save, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(DataError, match=rf"needs {package}.*pip install 'samerun\[train\]'"):
        read(save(SAVED[name], name))


def test_dropped_rows_are_counted_and_shown_for_each_pass(save):
    path = save('Reviews\ntext;label\n"a\nb";1\n\n' + ";0\n" * 4 + "c;1\n")
    table = open_table(path, ["label", "text"])
    for _ in range(2):
        for row in table.rows():
            if not row.cells[1]:
                table.drop(row, "empty text")
    assert table.dropped == {"blank": Dropped(1, (5,)), "empty text": Dropped(4, (6, 7, 8))}
    assert table.describe().splitlines() == [
        f"{path}: 2 rows (separated by semicolons, UTF-8, header on line 2)",
        "  skipped 1 line above the table, from 'Reviews'",
        "  dropped 1 row: blank (line 5)",
        "  dropped 4 rows: empty text (lines 6, 7, 8, ...)",
    ]


@pytest.mark.parametrize("name", ["a.tsv", "a.json"])
def test_a_file_is_never_held_whole(save, name):
    text, count = "word " * 1000, 2000
    as_json = json.dumps([{"text": text, "label": 1}] * count)
    path = save(as_json if name == "a.json" else "text\tlabel\n" + f"{text}\t1\n" * count, name)
    tracemalloc.start()
    try:
        assert sum(row.cells == (text, "1") for row in open_table(path, NAMES).rows()) == count
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


CELLS = st.text(st.sampled_from('ab1 ""\',;|\t\n\r\\\u2028é房😀'), max_size=8)


@settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gb18030"]),
)
def test_what_the_csv_module_writes_reads_back(save, rows, delimiter, quoting, encoding):
    rows = [(f"id{number}", *row) for number, row in enumerate(rows)]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([["id", *NAMES], *rows])
    named = encoding if encoding == "gb18030" else None  # a few random characters do not show their encoding
    assert read(save(file.getvalue().encode(encoding)), ["id", *NAMES], encoding=named) == rows


@pytest.mark.parametrize(
    "name",
    [
        *("title.csv", "utf-16.csv", "gb18030.csv", "tabs.txt", "packed.CSV.gz", "lines.jsonl", "indented.json"),
        *("lists.jsonl", "table.parquet", "book.xlsx"),
    ],
)
def test_a_damaged_file_is_read_or_refused_but_never_a_crash(save, name):
    chance = random.Random(name)
    whole = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    refused = 0
    for _ in range(40):
        at = chance.randrange(len(whole))
        junk = chance.choice([b"", b'"', b"\n", b"\t", b"\0", b"[", chance.randbytes(3)])
        path = save(whole[:at] + junk + whole[at + chance.choice([0, len(junk), 5, len(whole)]) :], name)
        refused += 1
        with contextlib.suppress(DataError):
            rows = read(path, chance.choice([NAMES, [0, 1]]))
            assert all(len(row) == 2 and all(type(cell) is str for cell in row) for row in rows)
            refused -= 1
    assert refused


@pytest.mark.parametrize("gap", ["", "\n"])
def test_json_rows_on_the_headers_own_line(save, gap):
    path = save(f'[["text","label"],["a",1],{gap}["b",0]]', "a.json")
    assert [row.cells for row in open_table(path, NAMES).rows()] == [("a", "1"), ("b", "0")]
    assert [entry.texts for entry in open_input(path, ["text"], ReadOptions()).entries()] == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label,\n" + "a,1,\n" * 300 + "b,0,late\n"),
        ("a.json", json.dumps([{"text": "a"}] * 300 + [{"text": "b", "remark": "late"}])),
    ],
    ids=["csv", "json"],
)
def test_prediction_keeps_a_column_that_only_late_rows_fill(save, name, content):
    source = open_input(save(content, name), ["text"], ReadOptions())
    assert list(source.entries())[-1].columns[source.names[-1]] == "late"


def test_a_comma_and_a_space_within_quotes_part_no_cells(save):
    path = save('id, text, label\n1,"clean, quiet", 1\n2,"old, loud", 0\n', "spaced-but-for-quotes.csv")
    assert [row[0] for row in read(path, NAMES)] == ["clean, quiet", "old, loud"]
