"""What a graph tells without being run or compiled: its sizes, its costs, its structure and its picture."""
