"""What a job reports when it ends."""

import dataclasses
from typing import Any

from zoo.jobs.rows import key_of

_LISTED_ERRORS = 5


@dataclasses.dataclass(repr=False)
class Summary:
    """Of this host's rows. The counts of rows include the `resumed` ones; tokens and seconds are this run's.

    `cut_off` answers reached their token limit. `first_errors` holds a few (id, message). `left_over` answers in
    the output, of any host, are to rows that have left the input.
    """

    answered: int = 0
    failed: int = 0
    resumed: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0
    seconds: float = 0.0
    first_errors: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    left_over: int = 0

    @property
    def rows(self) -> int:
        return self.answered + self.failed

    @property
    def tokens_per_second(self) -> float:
        return self.new_tokens / self.seconds if self.seconds else 0.0

    def count(self, row_id: Any, error: str | None, cut_off: bool) -> None:
        if error is None:
            self.answered += 1
            self.cut_off += cut_off
        else:
            self.failed += 1
            self.first_errors = [*self.first_errors, (row_id, error)][:_LISTED_ERRORS]

    def __repr__(self) -> str:
        lines = [
            f"{self.rows:,} rows: {self.answered:,} answered, {self.failed:,} failed"
            + (f", {self.cut_off:,} cut off at the token limit" if self.cut_off else "")
            + (f" ({self.resumed:,} from an earlier run)" if self.resumed else ""),
            f"{self.prompt_tokens:,} prompt tokens and {self.new_tokens:,} new ones in {self.seconds:,.1f} s, "
            f"{self.tokens_per_second:,.1f} new tok/s",
            *(f"  id {key_of(row_id)}: {error}" for row_id, error in self.first_errors),
        ]
        if unlisted := self.failed - len(self.first_errors):
            lines.append(f"  and {unlisted:,} more")
        if self.left_over:
            lines.append(f"The output also keeps {self.left_over:,} answers to rows that have left the input.")
        return "\n".join(lines)
