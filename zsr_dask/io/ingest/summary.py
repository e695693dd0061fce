"""The account that an ingest gives of itself."""

from collections import Counter
from dataclasses import dataclass, field

from zsr_dask._checks import listing


class IngestWarning(UserWarning):
    """Something in the files was stored as written, and may not mean what it says."""


@dataclass
class IngestSummary:
    """What `ingest` read, kept and dropped, and why. A reading is one value in a row.

    Attributes
    ----------
    files, rows_read : how many files were read, and how many rows below their headers
    rows_dropped, readings_dropped : how many were left out, by reason
    readings_added, readings_replaced : how many are new to the store, and how many corrected it
    text_columns : the columns that were not stored, because they hold only text
    warnings : what was stored as written, and may not mean what it says
    readings_removed : how many stored readings the files withdrew

    Examples
    --------
    >>> IngestSummary(rows_read=10, rows_dropped=Counter(empty=2)).rows_kept
    8
    """

    files: int = 0
    rows_read: int = 0
    rows_dropped: Counter[str] = field(default_factory=Counter)
    readings_added: int = 0
    readings_replaced: int = 0
    readings_dropped: Counter[str] = field(default_factory=Counter)
    text_columns: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    readings_removed: int = 0

    @property
    def rows_kept(self) -> int:
        """The rows that gave at least one reading."""
        return self.rows_read - self.rows_dropped.total()

    def __str__(self) -> str:
        def reasons(dropped: Counter[str]) -> str:
            causes = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
            return f"{dropped.total():,} dropped" + (f" ({causes})" if causes else "")

        replaced = f"{self.readings_replaced:,} replaced, " if self.readings_replaced else ""
        replaced += f"{self.readings_removed:,} removed, " if self.readings_removed else ""
        lines = [
            f"Files: {self.files:,}",
            f"Rows: {self.rows_read:,} read, {self.rows_kept:,} kept, {reasons(self.rows_dropped)}",
            f"Readings: {self.readings_added:,} added, {replaced}{reasons(self.readings_dropped)}",
        ]
        if self.text_columns:
            lines.append(f"Columns of text, not stored: {listing(self.text_columns, most=20)}")
        return "\n".join(lines + [f"Warning: {warning}" for warning in self.warnings])


@dataclass
class Tally:
    """One task's share of the summary."""

    rows_read: int = 0
    rows_dropped: Counter[str] = field(default_factory=Counter)
    readings_dropped: Counter[str] = field(default_factory=Counter)
    # By topic, so that a thousand files with one fault give one warning.
    warnings: dict[str, str] = field(default_factory=dict)

    def warn(self, topic: str, message: str) -> None:
        self.warnings.setdefault(topic, message)

    def add(self, other: "Tally") -> None:
        self.rows_read += other.rows_read
        self.rows_dropped += other.rows_dropped
        self.readings_dropped += other.readings_dropped
        self.warnings = self.warnings | other.warnings | self.warnings
