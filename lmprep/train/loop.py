"""The training loop, for every model and optimizer."""

from lmprep.train.guard import Apply, Rollback, Skip, Verdict
from lmprep.train.run import Run


def train(run: Run) -> None:
    """Whatever changes the weights is called here. Every rank takes the same branch."""
    learner, guard = run.learner, run.guard
    while not run.finished():
        batch = run.begin_step()
        if guard.passes_over(batch.step):
            outcome = learner.pass_over(batch)
            verdict: Verdict = Skip("rollback")
        else:
            run.grow()
            outcome = learner.backward(batch, run.plan.batch_size_at(batch.step), guard.loss_scale)
            verdict = guard.judge(outcome.loss, outcome.norm)
        match verdict:
            case Apply(max_norm):
                learner.update(outcome, max_norm, run.lr_scale(batch.step))
            case Skip(reason):
                learner.discard()
                run.count_skipped(batch.step, outcome, reason)
            case Rollback():
                learner.discard()
                run.roll_back(batch.step, verdict)
                continue
        run.advance(outcome)
        held_out = run.evaluate_if_due()
        run.report(outcome, verdict, held_out)
        run.save_if_due(held_out)
