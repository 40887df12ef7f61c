from bngraph.backends.cuda.planner.cost import FITTED
from tests.backends.cuda.planner.measured_plans import measured, picked_over_best


def test_picks_sum_to_within_five_percent_of_the_best_measured_tilings():
    cases = measured()
    assert len(cases) == 116
    assert picked_over_best(cases.values(), FITTED) < 1.05


def test_a_model_that_knows_nothing_of_waiting_fails_that_check():
    careless = FITTED._replace(tile=0, fold=0, barrier=0, exchange=0, piece=0, short_piece=0)
    assert picked_over_best(measured().values(), careless) > 1.05
