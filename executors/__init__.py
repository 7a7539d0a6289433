"""The node executors, which run the tasks of a plan. Imports `graph`, never `hybrid`."""
