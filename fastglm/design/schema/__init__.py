"""What a model knows of its input's columns, and how it encodes them."""

from fastglm.design.schema.blanks import Blanks
from fastglm.design.schema.categorical import Categorical
from fastglm.design.schema.frames import FrameView, Key
from fastglm.design.schema.hashed import Hashed
from fastglm.design.schema.options import Bases, Categories
from fastglm.design.schema.recipe import Recipe
from fastglm.design.schema.schema import Schema
from fastglm.design.schema.terms import Entries, Numeric, Term

__all__ = [
    "Bases", "Blanks", "Categorical", "Categories", "Entries", "FrameView", "Hashed", "Key", "Numeric",
    "Recipe", "Schema", "Term",
]  # fmt: skip
