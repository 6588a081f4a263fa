"""The checks of `audit`. Each is one module here, and one line in `CHECKS`."""

from samerun.probe.audit.calls import Check
from samerun.probe.audit.checks import (
    clipping,
    cut_graph,
    evaluation_mode,
    fetches,
    frozen,
    gradients,
    group_keys,
    leaked_rows,
    loads,
    losses,
    mixing,
    next_token,
    ranks,
    rounding,
    schedules,
    shuffles,
    training_mode,
    unoptimized,
)

CHECKS: tuple[type[Check], ...] = (
    unoptimized.UnoptimizedWeights,
    cut_graph.CutGraph,
    rounding.LostToRounding,
    frozen.FrozenWeightsMove,
    gradients.GradientUse,
    clipping.Clipping,
    group_keys.UnreadKeys,
    schedules.Schedules,
    training_mode.TrainingInEvalMode,
    evaluation_mode.EvaluationInTrainingMode,
    ranks.RankReports,
    fetches.FetchReports,
    shuffles.RepeatedOrder,
    leaked_rows.LeakedRows,
    next_token.VisibleTarget,
    mixing.SampleMixing,
    losses.WrongLoss,
    loads.FailedLoads,
)
