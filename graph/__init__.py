"""The graph IR, its operators and its rewrites. Imports neither `hybrid` nor `executors`."""
