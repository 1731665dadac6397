"""The manual's recipes for other libraries. tests/test_manual.py runs those marked `python`; these are the rest."""

import re

from ecosystem.installs import CHECKOUT

PAGES = ["frameworks.md", "hugging-face.md", "installing.md", "migration.md"]


def recipes_of(page):
    """By the heading that each stands under."""
    heading, found = "", {}
    text = (CHECKOUT / "docs" / page).read_text(encoding="utf-8")
    for title, language, code in re.findall(r"^#+ ([^\n]*)|^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        heading = title or heading
        if code and language != "python":
            assert heading not in found, f"{page} has two recipes under {heading}"
            found[heading] = code
    return found


def recipe(heading):
    (code,) = [recipes[heading] for recipes in map(recipes_of, PAGES) if heading in recipes]
    return code


def follow(heading, **names):
    """Runs a recipe with the names that it takes for granted, and returns all of its names."""
    exec(compile(recipe(heading), heading, "exec"), names)
    return names
