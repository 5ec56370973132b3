"""Rows from files, folders and tables, for jobs and for training alike."""
