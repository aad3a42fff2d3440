"""Readers of text formats and workbooks: weights, values, patterns and initial states."""
