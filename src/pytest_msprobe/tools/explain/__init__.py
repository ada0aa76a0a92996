"""Recognise known failures in a log or an exception."""
