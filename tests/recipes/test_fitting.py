import itertools

from hypothesis import given
from hypothesis import strategies as st

from mezzo.errors import UsageError
from mezzo.recipes.fitting import Saving, search

SAVINGS = [Saving(name, True, "") for name in "abcde"]


@given(st.lists(st.integers(0, 20), min_size=5, max_size=5), st.integers(0, 110))
def test_the_search_avoids_the_costliest_savings_that_any_choice_can(gains, budget):
    def peak_with(changes):
        return 100 - sum(gain for saving, gain in zip(SAVINGS, gains, strict=True) if saving.setting in changes)

    # In this order, doing without a costlier saving beats doing without all the cheaper ones.
    choices = [list(itertools.compress("edcba", mask))[::-1] for mask in itertools.product((0, 1), repeat=5)]
    best = next((choice for choice in choices if peak_with(choice) <= budget), list("abcde"))
    found = search(peak_with, SAVINGS, budget)
    assert [saving.setting for saving in found.savings] == best
    assert (found.peak, found.fits) == (peak_with(best), peak_with(best) <= budget)


def test_a_later_value_replaces_an_earlier_one_and_a_refused_saving_is_passed_over():
    def peak_with(changes):
        if "refused" in changes:
            raise UsageError("No.")
        return changes.get("size", 10)

    savings = [Saving("size", 8, ""), Saving("refused", True, ""), Saving("size", 4, ""), Saving("size", 2, "")]
    assert search(peak_with, savings, 5).savings == (Saving("size", 4, ""),)
