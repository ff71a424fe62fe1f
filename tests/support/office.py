"""Makes Office files."""

from io import BytesIO

from openpyxl import Workbook
from pptx import Presentation


def _saved(document):
    document.save(file := BytesIO())
    return file.getvalue()


def workbook(sheets, change=lambda book: None):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    return _saved(book)


def slides(texts_by_title):
    deck = Presentation()
    for title, text in texts_by_title.items():
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, text
    return _saved(deck)
