"""The `.hybrid` file, which docs/file-format.md specifies. Every later release must open what this saves."""
