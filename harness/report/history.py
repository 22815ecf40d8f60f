"""What the report remembers of a run from one start to the next. Each checkpoint stores it."""

from dataclasses import dataclass, field
from typing import Protocol

Scores = dict[str, float | None]  # None stands for a score that is not finite

MARGIN = 0.01  # nats of validation loss. A run stands for best/ only if that is better by more than this


class Progress(Protocol):
    """What the harness reads of train.py's TrainState."""

    step: int
    position: int
    tokens: int
    evaluated: bool
    best_val_loss: float | None
    train_s: float


@dataclass
class OriginalScores:
    """The bits per byte of init_from as it was given, where the run's step 0 is another model."""

    val_bpb: float | None = None
    text_bpb: dict[str, float] = field(default_factory=dict)


@dataclass
class Point:
    """The scores of the model (1 - weight) * init_from + weight * the trained one."""

    weight: float
    val_loss: float | None
    val_bpb: float | None
    texts: dict[str, Scores]  # by the names of eval_texts


@dataclass
class History:
    first_scores: Scores = field(default_factory=dict)  # of the model that the run was given
    scores: Scores = field(default_factory=dict)  # of the latest evaluation
    scored_step: int | None = None  # when that was
    first_text_scores: dict[str, Scores] = field(default_factory=dict)  # of the given model, on each of eval_texts
    text_scores: dict[str, Scores] = field(default_factory=dict)  # of the latest evaluation
    noted_forgetting: bool = False
    mean_loss: float | None = None  # a running mean
    lowest_mean_loss: float | None = None
    diverged: bool = False
    good_step: int = 0  # the last step whose weights gave an ordinary loss
    elapsed_s: float = 0.0  # over all of the run's starts
    wandb_id: str | None = None

    def watch_loss(self, step: int, loss: float) -> None:
        """Notes the loss that this step's weights gave. The run has diverged while its mean is far above the lowest."""
        if self.mean_loss is None or self.lowest_mean_loss is None:
            self.mean_loss = loss
            self.lowest_mean_loss = loss
        self.mean_loss = 0.9 * self.mean_loss + 0.1 * loss
        self.lowest_mean_loss = min(self.lowest_mean_loss, self.mean_loss)
        self.diverged = self.has_blown_up(self.mean_loss)
        if not self.has_blown_up(max(loss, self.mean_loss)):
            self.good_step = step

    def has_blown_up(self, loss: float) -> bool:
        return self.lowest_mean_loss is not None and loss > 1.5 * self.lowest_mean_loss + 1

    def is_worse_than(self, best_val_loss: float | None) -> bool:
        """Returns whether the model as it is now is worse than best/."""
        if best_val_loss is None:
            return False
        val_loss = self.scores.get("val_loss")
        return self.diverged or val_loss is None or val_loss > best_val_loss + MARGIN
