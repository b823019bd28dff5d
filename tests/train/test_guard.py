import math

from lmprep.curriculum.recipe.training_settings import GuardSettings
from lmprep.train.guard import LOSS_SCALE_GROWTH_STEPS, Apply, Guard, Rollback, Skip


def guard(scales_loss=False, **settings):
    return Guard(GuardSettings(**settings), vocab_size=256, scales_loss=scales_loss)


def test_the_percentile_takes_over_from_the_fixed_limit_and_forgets_old_norms():
    judge = guard(clip_norm=7, clip_percentile=50, clip_min_history=3, clip_max_history=3).judge
    limits = [judge(1.0, norm).max_norm for norm in (1, 2, 9, 30, 40, 50)]
    assert limits == [7, 7, 7, 2, 9, 30]
    assert guard(clip_norm=0).judge(1.0, 1e9) == Apply(math.inf)


def test_a_spike_is_relative_and_stays_out_of_the_history():
    watching = guard(spike_factor=2)
    for loss in (3.0, 2.0, 1.0, 3.9):
        assert isinstance(watching.judge(loss, 1.0), Apply)
    assert isinstance(watching.judge(5.1, 1.0), Rollback)
    assert watching.state.losses == [3.0, 2.0, 1.0, 3.9]


def test_a_new_mixture_may_be_harder_but_not_much_worse_than_guessing():
    watching = guard(spike_factor=2)
    for _ in range(9):
        watching.judge(1.0, 1.0)
    watching.expect_new_losses()
    assert isinstance(watching.judge(2.1 * math.log(256), 1.0), Rollback)
    assert all(isinstance(watching.judge(loss, 1.0), Apply) for loss in (6, 4, 3, 3, 3, 3))
    assert isinstance(watching.judge(7.0, 1.0), Rollback)


def test_only_an_unbroken_run_of_non_finite_steps_rolls_back():
    judge = guard(max_nonfinite_steps=2, skip_steps=1).judge
    assert judge(math.nan, 1.0) == judge(1.0, math.inf) == Skip("non_finite")
    assert isinstance(judge(1.0, 1.0), Apply)
    assert judge(math.inf, 1.0) == judge(math.nan, math.nan) == Skip("non_finite")
    assert judge(math.nan, 1.0) == Rollback("3 steps in a row were not finite", skip_steps=4)


def test_fp16_overflows_lower_the_scale_and_are_not_held_against_the_run():
    scaling = guard(scales_loss=True, max_nonfinite_steps=1)
    assert [scaling.judge(1.0, math.inf) for _ in range(6)] == [Skip("overflow")] * 6
    assert scaling.loss_scale == 2**10
    for _ in range(LOSS_SCALE_GROWTH_STEPS):
        scaling.judge(1.0, 1.0)
    assert scaling.loss_scale == 2**11
