"""Labels: the right record for each file, as `eval`, `review` and `examples=` use them."""

from treadle.extraction.labels.files import Label, read_labels, save_label
from treadle.extraction.labels.tables import read_table

__all__ = ["Label", "read_labels", "read_table", "save_label"]
