"""Scripts that join or reorder their letters, such as Arabic and Devanagari. Not every Pillow can set them."""

import re

import uharfbuzz as hb
from bidi import get_base_level, get_display
from PIL import Image, ImageFont

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")  # less the digits
LETTERS = f"{RIGHT_TO_LEFT.pattern}|[\u0900-\u109f\u1780-\u17ff]"


class Shaped:
    """A font for one paragraph, whose first letter sets the direction of all its lines."""

    def __init__(self, font: ImageFont.FreeTypeFont, paragraph: str) -> None:
        self.size, self.direction = font.size, "R" if get_base_level(paragraph) else "L"
        self.font = hb.Font(hb.Face(hb.Blob.from_file_path(font.path)))
        self.scale = self.size / self.font.face.upem

    def _glyphs(self, line: str) -> list[tuple[int, hb.GlyphPosition]]:
        """From left to right. The line is put in that order first, and then shaped a run of one script at a time."""
        glyphs: list[tuple[int, hb.GlyphPosition]] = []
        runs = re.split(f"((?:{LETTERS}|[\u200c\u200d])+)", get_display(line, base_dir=self.direction))
        for run in filter(None, runs):
            buffer, backwards = hb.Buffer(), RIGHT_TO_LEFT.search(run)
            buffer.add_str(get_display(run))  # back in the order in which it is typed
            buffer.direction = "rtl" if backwards else "ltr"
            buffer.guess_segment_properties()
            hb.shape(self.font, buffer)
            glyphs += zip((info.codepoint for info in buffer.glyph_infos), buffer.glyph_positions, strict=True)
        return glyphs

    def getlength(self, line: str) -> float:
        return self.scale * sum(position.x_advance for _, position in self._glyphs(line))

    def draw(self, page: Image.Image, middle: int, line: str) -> None:
        """In black, centred on the row `middle`."""
        pen, x, scale = hb.RasterDraw(), (page.width - self.getlength(line)) / 2, self.scale
        for glyph, position in self._glyphs(line):
            origin = x + scale * position.x_offset, middle + self.size / 4 - scale * position.y_offset
            pen.transform = (scale, 0, 0, -scale, *origin)
            pen.draw_glyph(self.font, glyph)
            x += scale * position.x_advance
        ink = pen.render()
        box = ink.extents
        mask = Image.frombytes("L", (box.width, box.height), ink.buffer, "raw", "L", box.stride)
        page.paste(0, (box.x_origin, box.y_origin), mask)
