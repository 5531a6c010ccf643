"""Users' names as text that matplotlib can draw: short, literal, and in a font that has them."""

from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams


def lettering(name: str, longest: int) -> tuple[str, dict[str, Any]]:
    """`name` in at most `longest` characters, with the properties of its `Text`.

    A character that no installed font has becomes its escape, so that names still differ.
    """
    families = list(rcParams["font.family"])
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    parts = []
    for character in _shortened(" ".join(name.split()), longest):
        if character.isprintable() and default.get_char_index(ord(character)):
            parts.append(character)
        elif character.isprintable() and (family := _family_with(character)):
            parts.append(character)
            families += [family] * (family not in families)
        else:
            parts.append(ascii(character)[1:-1])
    text = _shortened("".join(parts), longest)
    return text, {"family": families, "parse_math": False, "usetex": False}


def _shortened(text: str, longest: int) -> str:
    """Names that begin alike tend to differ at their ends, so the middle goes."""
    kept = (longest - 1) // 2
    return text if len(text) <= longest else f"{text[:kept]}…{text[-kept:]}"


@cache
def _family_with(character: str) -> str | None:
    for entry in font_manager.fontManager.ttflist:
        plain = entry.style == "normal" and entry.weight in (400, "normal")
        boxes = entry.name.startswith("Last Resort")  # it has a placeholder for every character
        if (
            plain
            and not boxes
            and font_manager.get_font(entry.fname).get_char_index(ord(character))
        ):
            return entry.name
    return None
