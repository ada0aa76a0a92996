"""The golden check: record a run, and judge later runs against the recording."""
