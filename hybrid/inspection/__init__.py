"""Ways to see inside a model: analyse it, profile it, and find where its answers go wrong."""

from graph.analysis.analysis import GraphAnalysis
from graph.analysis.formula import Formula
from graph.analysis.page import Page
from hybrid.inspection.analysis import ModelAnalysis, analyze
from hybrid.inspection.comparison import Comparison, check
from hybrid.inspection.profiles import Profile
from hybrid.inspection.values import Finding, dump, fetch, first_nan

__all__ = [
    "Comparison",
    "Finding",
    "Formula",
    "GraphAnalysis",
    "ModelAnalysis",
    "Page",
    "Profile",
    "analyze",
    "check",
    "dump",
    "fetch",
    "first_nan",
]
