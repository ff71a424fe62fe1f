"""Files as people save them give the text that they mean."""

from datetime import datetime

import pytest

from hal_engine import User, create_hal_engine
from hal_engine.plugins.conversion.tables import csv_as_markdown, workbook_as_markdown
from hal_engine.plugins.conversion.text import decode
from hal_engine.plugins.retrieval.chunking import chunk
from tests.support.office import slides, workbook

PRICES = "| Item | Price |\n| --- | --- |\n| Saddle | 4,50 |\n| Bell | 007 |"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gb18030", "名称,价格\n车座,42\n"),
        ("big5", "顧客可以在十四天內退貨但是商品必須保持完好。"),
        ("cp932", "返品は十四日以内にお願いします。"),
        ("cp949", "반품은 십사일 이내에 가능합니다."),
        ("cp1251", "Товар;Цена\nСедло;42\n"),  # noqa: RUF001
        ("cp1251", "a,b\n" * 100_000 + "Наша гарантия составляет два года."),
        ("cp1250", "Zażółć gęślą jaźń, proszę o zwrot towaru."),
        ("cp1252", "El niño comió mañana."),
        ("cp1252", "£5 each"),
        ("cp1252", "Temp 20°C ±2"),
        ("cp1252", "Voilà, très bien, où?"),
        ("cp1256", "الضمان لمدة سنتين من تاريخ الشراء"),
        ("utf-16-le", "No mark says what this is."),
        ("utf-16", "退货"),
        ("utf-32", "Café"),
        ("utf-8-sig", "Café"),
    ],
    ids=lambda value: value[:10],
)
def test_an_encoding_is_recognised(encoding, text):
    assert decode(text.replace("\n", "\r\n").encode(encoding)) == text


def test_a_stray_byte_spoils_only_itself():
    assert decode("Der Kühlschrank ist grün".encode() + b"\x92") == "Der Kühlschrank ist grün\ufffd"


@pytest.mark.parametrize(
    "text",
    [
        'Item,Price\nSaddle,"4,50"\nBell,007\n',
        'Item, Price\nSaddle, "4,50"\nBell, 007',
        "Item;Price\nSaddle;4,50\nBell;007\n",
        "Item\tPrice\nSaddle\t4,50\nBell\t007\n",
        "Item|Price\nSaddle|4,50\nBell|007\n",
        "sep=;\nItem;Price\nSaddle;4,50\nBell;007\n",
        "\n;;;\n;Item;Price;\n;Saddle;4,50;\n;;;\n;Bell;007;\n",
    ],
)
def test_a_csv_file_gives_one_table_however_it_is_separated(text):
    assert csv_as_markdown(text) == PRICES


def test_a_title_is_no_header_and_odd_cells_keep_their_rows():
    assert csv_as_markdown("Prices, 2026\n\nItem;Price\nSaddle;4,50\nBell;007") == f"Prices, 2026\n\n{PRICES}"
    assert csv_as_markdown('a,b\n"x|y","two\nlines"').endswith('| "x|y" | two lines |')
    assert csv_as_markdown('a,b\n"26 wheel,1\nBell,2').endswith('| "26 wheel | 1 |\n| Bell | 2 |')


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_workbook_keeps_what_its_formats_mean(is_merged):
    def change(book):
        sheet = book["Stock"]
        for cell, number_format in {"B3": "00000", "C3": "0%", "D3": "[$€-407]#,##0.00"}.items():
            sheet[cell].number_format = number_format
        book["Margins"].sheet_state = "hidden"
        if is_merged:
            sheet.merge_cells("A3:A4")
            sheet["XFD20000"].number_format = "0%"  # A stray format makes the sheet look huge.

    rows = [
        ["Stock in May"],
        ["Shop", "Zip", "Tax", "Price", "Since"],
        ["North", 1234, 0.07, 0.1 + 0.2, datetime(2026, 2, 1)],  # noqa: DTZ001
        [None, "NA", None, "=D3*2", True],
    ]
    assert workbook_as_markdown(workbook({"Stock": rows, "Empty": [], "Margins": [["secret"]]}, change)) == (
        "# Stock\n\nStock in May\n\n| Shop | Zip | Tax | Price | Since |\n| --- | --- | --- | --- | --- |\n"
        "| North | 01234 | 7% | €0.3 | 2026-02-01 |\n"
        f"| {'North' if is_merged else ''} | NA |  | =D3*2 | TRUE |\n\n"
        "# Margins\n\nThis sheet is hidden, and was not read."
    )


@pytest.mark.parametrize("top", ["| Part | Net |\n|---|--:|", "|  |  |\n| --- | --- |\n| Part | Net |"])
@pytest.mark.parametrize("by_heading", [True, False])
def test_each_passage_of_a_long_table_has_its_header(top, by_heading):
    rows = [f"| P{number} | {number} |" for number in range(100)]
    text = "\n".join(["Before.", top, *rows, "After."])
    before, *pieces, after = (each.text for each in chunk("a", text, by_heading=by_heading, size=200))
    assert (before, after) == ("Before.", "After.")
    assert all(each.startswith("| Part | Net |\n") and len(each) <= 200 for each in pieces)
    assert [row for each in pieces for row in each.split("\n")[2:]] == rows


def test_a_row_too_wide_for_a_passage_names_its_columns_and_itself():
    names, values = [f"column{n}" for n in range(40)], ["A-17", '"x|y"', *(f"v{n}" for n in range(2, 40))]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (names, ["-"] * 40, values))
    pieces = [each.text for each in chunk("a", table, by_heading=True, size=200)]
    assert all(each.startswith("column0: A-17\n") and len(each) <= 200 for each in pieces)
    assert [line for each in pieces for line in each.split("\n")[1:]] == [
        f"{name}: {value}" for name, value in zip(names[1:], values[1:], strict=True)
    ]


async def test_tables_and_slides_are_among_the_documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [["Товар", "Цена"], *([f"щипцы {number}", number] for number in range(300))]
    (tmp_path / "PARTS.CSV").write_bytes(
        "\r".join(f"{name};{price}" for name, price in rows).encode("cp1251")
    )
    (tmp_path / "stock.Xlsx").write_bytes(workbook({"Bells": [["Item", "Left"], ["gong", 12]]}))
    (tmp_path / "plan.pptx").write_bytes(slides({"Roadmap": "Tandems arrive in June"}))
    async with create_hal_engine(documents=["PARTS.CSV", "stock.Xlsx", "plan.pptx"]) as engine:
        await engine.documents.add("rates.tsv", "Day\tRate\nSunday\t9")
        part, gong, tandem, rate = [
            (await engine.documents.search(User("ada"), word))[0]
            for word in ("щипцы 250", "gong", "tandem", "Sunday")
        ]
    assert part.text.startswith("| Товар | Цена |")
    assert "| щипцы 250 | 250 |" in part.text
    assert (gong.heading, gong.text) == ("Bells", "| Item | Left |\n| --- | --- |\n| gong | 12 |")
    assert (tandem.heading, tandem.text) == ("Roadmap", "Tandems arrive in June")
    assert rate.text.endswith("| Sunday | 9 |")
