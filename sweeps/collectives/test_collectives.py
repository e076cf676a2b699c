"""Every form of every collective, by dtype, layout, reduction, subgroup and world size."""

from functools import partial
from itertools import product

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pytest_cudarepro.strategies import dtypes, shapes

from ..depth import add_sweep
from ..ranks import in_ranks
from .case import DTYPES, GROUPS, INPUT_LAYOUTS, LAYOUTS, REDUCTIONS, Case
from .checking import check
from .forms import FORMS

# Several forms are deprecated, and still much used.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*deprecated")

EXAMPLES = {2: 100, 3: 30, 4: 10}


def strategies_for(form):
    # Writing to an expanded tensor is the caller's mistake.
    layouts = st.sampled_from(LAYOUTS if form.is_in_place else INPUT_LAYOUTS)
    of_some_forms = {
        "output_layout": st.sampled_from(LAYOUTS),
        "gradient_layout": st.sampled_from([None, *INPUT_LAYOUTS]),
        "reduction": st.sampled_from(REDUCTIONS),
        "root": st.integers(0, 3),
        "dim": st.integers(-2, 2),
    }
    return {
        "shape": shapes(max_side=4) | shapes(min_side=2, max_side=65, max_numel=4096),
        "dtype": dtypes(*DTYPES),
        "layout": layouts,
        "last_ranks_layout": st.none() | layouts,
        "group": st.sampled_from(GROUPS),
        **{name: of_some_forms[name] for name in form.draws},
    }


def sweep(form, ranks):
    @in_ranks(ranks)
    @given(**strategies_for(form))
    def test(process_group, **case):
        check(form, Case(**case), process_group)

    if ranks == 2 and "reduction" in form.draws:
        # A bug often needs one pair of these, which a few random examples could miss.
        simplest = {name: getattr(Case, name, None) for name in strategies_for(form)}
        simplest |= {"shape": (3,), "layout": "contiguous", "group": "world"}
        for dtype, reduction in product(DTYPES, REDUCTIONS):
            test = example(**simplest | {"dtype": dtype, "reduction": reduction})(test)
    return test


for _ranks, _examples in EXAMPLES.items():
    for _form in FORMS:
        _name = f"test_{_form.name}_on_{_ranks}"
        add_sweep(globals(), _name, _examples, partial(sweep, _form, _ranks))
