"""A model's Markdown as terminal lines. Nothing that it wrote is hidden, and nothing in it reaches the terminal raw."""

import re
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment, Segments
from rich.syntax import Syntax
from rich.table import Table

from rushlight.cli.output import printable

# HTML, link definitions and images would vanish from the screen, so they stay text.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["reference", "image"])

WIDE, OPENING, CLOSING = "\u3001-\u30ff\u3400-\u9fff\uff01-\uff60", "（《「『【", "，。、；：！？）》」』】”’…,.;:!?)"
BREAK = "\x1f"  # Rich takes it for a blank of no width, and `render` takes it out again


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Syntax]:
        """No margin and the terminal's own colours: it can be copied, and suits light and dark screens."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                table.show_edge = False
                for column in table.columns:
                    column.overflow = "fold"  # not an ellipsis
                yield table


class Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = PARSER.parse(text)
        for block in self.parsed:
            for token in block.children or ():
                if token.type == "softbreak":  # a model that breaks a line means it, as in a poem
                    token.type = "hardbreak"
                token.content = breakable(token.content)


def breakable(text: str) -> str:
    """Chinese and Japanese have no spaces to wrap at: a line may end after any character, except before a mark."""
    return re.sub(f"([{WIDE}])(?![{CLOSING}])(?<![{OPENING}])", rf"\1{BREAK}", text)


def settled_length(text: str) -> int:
    """How much of a growing text is made of blocks that no more text can change."""
    lines = text.split("\n")[:-1]
    starts = [token.map[0] for token in PARSER.parse("\n".join(lines)) if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0


def render(console: Console, content: RenderableType) -> list[str]:
    """Lines with their colour codes and no blanks at the end. The last column stays free, so that none wraps."""
    lines = []
    for segments in console.render_lines(content, console.options.update_width(max(1, console.width - 1)), pad=False):
        segments = [Segment(printable(text.replace(BREAK, "")), style) for text, style, _ in segments]
        while segments and not segments[-1].text.strip(" "):
            segments.pop()
        if segments:
            segments[-1] = Segment(segments[-1].text.rstrip(" "), segments[-1].style)
        with console.capture() as capture:
            console.print(Segments(segments), end="", crop=False)
        lines.append(capture.get())
    first = next((index for index, line in enumerate(lines) if line), len(lines))
    while len(lines) > first and not lines[-1]:
        lines.pop()
    return lines[first:]
