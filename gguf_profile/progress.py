"""What a run tells as it goes."""


class Progress:
    """Tells nothing. `gguf_profile.report.progress` has the ones that do."""

    def say(self, message: str) -> None:
        """A step or a fact, as one sentence."""

    def begin_pass(self, number: int, total: int, label: str, total_bytes: int) -> None:
        """Pass `number` of `total` is about to deliver `total_bytes` to its devices."""

    def advance(self, done_bytes: int) -> None:
        """The pass has delivered this much so far."""

    def end_pass(self, outcome: str) -> None:
        """The pass has ended, one way or another."""
