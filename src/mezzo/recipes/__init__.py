"""Complete trainers and samplers, written against the public API, and the loop that they share."""

from importlib import import_module
from typing import TYPE_CHECKING

from mezzo.errors import UsageError, suggest

if TYPE_CHECKING:
    from mezzo.recipes.recipe import Recipe

# Named rather than imported, so that listing them loads neither torch nor a recipe's extras.
RECIPES = {"gpt": "mezzo.recipes.gpt"}


def find_recipe(name: str) -> "Recipe":
    if name not in RECIPES:
        raise UsageError(f"Unknown recipe {name!r}.{suggest(name, RECIPES)} Use one of: {', '.join(RECIPES)}.")
    recipe: Recipe = import_module(RECIPES[name]).RECIPE
    return recipe
