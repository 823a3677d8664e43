"""Classification from a few labelled examples: self-supervised sparse coding, its peers, and features."""

from flcs_model.classify.coders import CRC, LLC, SRC, SelfSupervisedSparseCoding
from flcs_model.classify.graphs import time_edges
from flcs_model.classify.svm import LinearSVM, RbfSVM

__all__ = ["CRC", "LLC", "SRC", "LinearSVM", "RbfSVM", "SelfSupervisedSparseCoding", "time_edges"]
