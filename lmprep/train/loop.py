"""The training loop, for every model and optimizer."""

from lmprep.train.guard import NO_TARGETS, Apply, Rollback, Skip, Verdict
from lmprep.train.session import Session


def train(session: Session) -> None:
    """Whatever changes the weights is called here. Every rank takes the same branch."""
    learner, guard = session.learner, session.guard
    while not session.finished():
        batch = session.begin_step()
        if guard.passes_over(batch.step):
            outcome = learner.pass_over(batch)
            verdict: Verdict = Skip("rollback")
        else:
            session.grow()
            outcome = learner.backward(
                batch, session.plan.batch_size_at(batch.step), guard.loss_scale
            )
            warming_up = batch.step <= session.recipe.schedule.warmup_steps
            verdict = NO_TARGETS
            if outcome.targets:
                verdict = guard.judge(outcome.loss, outcome.norm, warming_up=warming_up)
        match verdict:
            case Apply(max_norm):
                learner.update(outcome, max_norm, session.lr_scale(batch.step))
            case Skip(reason):
                learner.discard(keep_carry=verdict is NO_TARGETS)
                session.count_skipped(batch.step, outcome, reason)
            case Rollback():
                learner.discard()
                session.roll_back(batch.step, verdict)
                continue
        session.advance(outcome)
        measured = session.evaluate_if_due()
        session.report(outcome, verdict, measured)
        session.save_if_due(measured.held_out)
