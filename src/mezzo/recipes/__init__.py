"""Complete trainers and samplers, written against the public API, and the loop that they share."""

from typing import TYPE_CHECKING

from mezzo.errors import UsageError, suggest
from mezzo.extras import import_extra

if TYPE_CHECKING:
    from mezzo.recipes.recipe import Recipe

# Named rather than imported, so that listing them loads neither torch nor a recipe's extras.
RECIPES = {
    "gpt": "mezzo.recipes.gpt",
    "masked-diffusion": "mezzo.recipes.masked_diffusion",
    "unet": "mezzo.recipes.unet",
    "video": "mezzo.recipes.video",
}


def find_recipe(name: str) -> "Recipe":
    if name not in RECIPES:
        raise UsageError(f"Unknown recipe {name!r}.{suggest(name, RECIPES)} Use one of: {', '.join(RECIPES)}.")
    recipe: Recipe = import_extra(RECIPES[name], f"The recipe {name}").RECIPE
    return recipe
